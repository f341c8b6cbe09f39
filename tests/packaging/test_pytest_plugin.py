"""What installing Tidegate does to a project's own tests."""

import sys
import tomllib

from .tools import ROOT, call


def test_fixtures_work_without_pytest_asyncio(tmp_path):
    (tmp_path / "test_theirs.py").write_text("def test_it(monkeypatch): ...")
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"].get("pytest11", {})
    plugins = [f"-p{name}" for name in ("looptime_plugin", *ours.values())]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT / "consumers")}
    call(sys.executable, "-m", "pytest", *plugins, cwd=tmp_path, PYTEST_ADDOPTS="", **variables)
