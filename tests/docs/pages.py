"""The manual's pages, and running their Python blocks.

The blocks of a page run in order as one module, so a block may continue an earlier one. Top-level `await`
works. A block that opens with "```python fragment" is only compiled. One whose first line is "# NAME.py"
is also saved as that file, for later blocks to import. Then each `test_*` function is called, if it needs
no fixture but `monkeypatch` and no broker. Nothing may use the network.
"""

import ast
import asyncio
import inspect
import os
import re
import sys
import traceback
import types
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    line: int
    fragment: bool
    text: str


def blocks(page, language):
    text = page.read_text()
    return [
        Block(text.count("\n", 0, found.start(3)), found[2].strip() == "fragment", found[3])
        for found in FENCE.finditer(text)
        if found[1] == language
    ]


def save_files(page, folder):
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block.text):
            (folder / named[1]).write_text(block.text)


def run(page, folder):
    """For a process of its own. The first failure's traceback goes to the file `failure`."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.addaudithook(_refuse_network)
    save_files(page, folder)
    module = sys.modules["page"] = types.ModuleType("page")
    try:
        with asyncio.Runner() as runner:
            for block in blocks(page, "python"):
                code = compile("\n" * block.line + block.text, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if not block.fragment and inspect.iscoroutine(result := eval(code, vars(module))):
                    runner.run(result)
        for name, test in list(vars(module).items()):
            if name.startswith("test_"):
                _call(test)
    except BaseException:
        (folder / "failure").write_text(traceback.format_exc())
        sys.exit(1)


def _call(test):
    fixtures = set(inspect.signature(test).parameters)
    if fixtures <= {"monkeypatch"} and all(one.name == "asyncio" for one in getattr(test, "pytestmark", ())):
        with pytest.MonkeyPatch.context() as monkeypatch:
            if inspect.iscoroutine(result := test(**dict.fromkeys(fixtures, monkeypatch))):
                asyncio.run(result)


def _refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        sys.exit("A block used the network. Use memory:// or a Harness, or mark it as a fragment.")
