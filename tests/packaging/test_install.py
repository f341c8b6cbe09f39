"""Fresh installs with one extra, from a wheel and from a git URL."""

import asyncio
import shutil
import sys

import pytest

from .tools import OTHER, ROOT, call, check_billing, check_missing_extra, check_types

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    """Both are made from the working tree, so that they hold what is being tested."""
    repository, wheels = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("wheels")
    for name in ("consumers", "adapters"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        call(*git, *arguments, cwd=repository)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=wheels)
    return {"wheel": next(wheels.glob("*.whl")).as_uri(), "git": f"git+{repository.as_uri()}"}


@pytest.mark.parametrize(("origin", "rig_kind"), [("wheel", "kafka"), ("git", "rabbitmq")])
async def test_a_fresh_install_works(origin, rig, origins, tmp_path):
    scripts, folder = tmp_path / "venv/bin", tmp_path / "work"
    folder.mkdir()

    def install_and_try():
        call(sys.executable, "-m", "venv", scripts.parent, cwd=folder)
        call(scripts / "pip", "install", f"tidegate[{rig.kind}] @ {origins[origin]}", cwd=folder)
        where = call(scripts / "python", "-c", "import tidegate; print(tidegate.__file__)", cwd=folder).stdout
        assert where.startswith(str(scripts.parent / f"lib/python3.{sys.version_info.minor}"))
        demo = call(scripts / "tidegate", "demo", cwd=folder)
        assert demo.stdout
        assert "Traceback" not in demo.stderr
        check_missing_extra(scripts, folder, OTHER[rig.kind])
        check_types(scripts, folder, ROOT / "examples/billing.py")

    # In a thread, so that the rig's connections keep their heartbeats.
    await asyncio.to_thread(install_and_try)
    await check_billing(scripts, folder, rig)
