"""The development install, used from another folder."""

import sys
from pathlib import Path

import pytest

from tests.rigs import on

from .tools import CLIENTS, ROOT, check_billing, check_missing_extra, check_types

SCRIPTS = Path(sys.executable).parent


@on("kafka", "rabbitmq")
async def test_the_billing_example_runs_without_the_other_brokers_client(rig, tmp_path):
    await check_billing(SCRIPTS, tmp_path, rig)


def test_a_missing_extra_gives_one_clear_message(tmp_path):
    hidden = dict.fromkeys(set.union(*CLIENTS.values()))
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update({hidden})")
    for extra in CLIENTS:
        check_missing_extra(SCRIPTS, tmp_path, extra, PYTHONPATH=str(tmp_path))


def test_a_users_module_passes_strict_mypy(tmp_path):
    check_types(SCRIPTS, tmp_path)


@pytest.mark.soak
def test_the_examples_pass_strict_mypy(tmp_path):
    check_types(SCRIPTS, tmp_path, *(ROOT / "examples").glob("*.py"))
