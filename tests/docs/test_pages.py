"""The manual's code runs, and its links lead somewhere."""

import multiprocessing
import re
import tomllib

import pytest

from tidegate.settings import Settings

from . import pages
from .pages import FENCE, PAGES, blocks


def each(some):
    return pytest.mark.parametrize("page", some, ids=lambda page: page.name)


def exit_code(page, folder):
    # Pages set process-wide things, such as a tracer. Forking saves each of them the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "tidegate.testing"])
    process = context.Process(target=pages.run, args=(page, folder))
    process.start()
    try:
        process.join(120)
        return process.exitcode
    finally:
        process.kill()


@each([page for page in PAGES if blocks(page, "python")])
def test_the_python_blocks_run(page, tmp_path):
    assert exit_code(page, tmp_path) == 0, (tmp_path / "failure").read_text()


@pytest.mark.parametrize(
    ("text", "fails"),
    [
        ("```python\nx = 1\n```\n```python fragment\nawait y\n```\n```python\nassert x\n```", False),
        ("```python\nasync def test_it():\n    assert False\n```", True),
        ("```python fragment\nnot Python at all\n```", True),
    ],
)
def test_a_broken_block_is_noticed(text, fails, tmp_path):
    (tmp_path / "page.md").write_text(text)
    assert exit_code(tmp_path / "page.md", tmp_path) == fails


def test_the_sample_settings_files_are_valid():
    files = [one for page in PAGES for one in blocks(page, "toml") if one.text.startswith("# tidegate.toml")]
    assert files
    for file in files:
        assert Settings.check(tomllib.loads(file.text), "tidegate.toml").model_fields_set


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!\w+:)([^)"\s]+)', prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
