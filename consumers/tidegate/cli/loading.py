"""What the commands share: finding the user's app, and running a coroutine."""

import gc
import importlib
import os
import sys
from collections.abc import Coroutine
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any
lazy import asyncio
lazy import logging

import typer

from tidegate.errors import ConfigError
lazy from tidegate.app import App

# More than the objects of one delivery, which would otherwise be searched for cycles again and again.
_COLLECT_AFTER = 5000
_REUSED_BLOCK = 4 << 20

AppName = Annotated[str, typer.Argument(metavar="APP", help="The app, as module:attribute.")]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Settings. The default is ./tidegate.toml.")
]


def load_app(name: str, config: Path | None = None, **overrides: Any) -> App:
    """`billing`, `billing:app` and `src/billing.py:app` all work. An override of `None` is left out."""
    location, _, attribute = name.strip().partition(":")
    is_path = location.endswith(".py") or os.sep in location
    module_name = Path(location).stem if is_path else location
    if not all(module_name.split(".")):
        raise ConfigError(f"APP is module:attribute, such as billing:app, not {name!r}")
    # Before the app's folder is on the import path, where its `queue.py` would replace Python's.
    importlib.import_module("tidegate.app")
    try:
        folder = Path(location).resolve().parent if is_path else Path.cwd()
    except FileNotFoundError:
        raise ConfigError("The current directory has been deleted: change to the app's") from None
    module = _import_file(module_name, folder) if is_path else _import(module_name, folder)
    # A `dictConfig` in the app's module disables the loggers that exist by then, which ours do.
    log = logging.getLogger("tidegate")
    for each in log, *log.getChildren():
        each.disabled = False
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, App):
        found = [f"{module_name}:{key}" for key, value in vars(module).items() if isinstance(value, App)]
        hint = f"; try {found[0]}" if found else ""
        raise ConfigError(f"{module_name}:{attribute or 'app'} is not a tidegate.App{hint}")
    app.configure(config, **{key: value for key, value in overrides.items() if value is not None})
    return app


def _import(name: str, folder: Path) -> ModuleType:
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"There is no module {name!r} in {folder} or on the import path") from None


def _import_file(name: str, folder: Path) -> ModuleType:
    """Never a module of that name from elsewhere, which may be another service's app."""
    if (wanted := PathFinder.find_spec(name, [str(folder)])) is None:
        raise ConfigError(f"There is no module {name!r} in {folder}")
    module = _import(name, folder)
    if getattr(module, "__file__", None) != wanted.origin:
        raise ConfigError(f"Python has loaded another module named {name!r}. Rename the one in {folder}")
    return module


def run_async[T](main: Coroutine[Any, Any, T]) -> T:
    """On uvloop, where that is installed. The process is ours, so its memory management is tuned too."""
    factory = importlib.import_module("uvloop").new_event_loop if find_spec("uvloop") else None
    # Once it has freed a block this large, glibc reuses smaller ones instead of mapping fresh pages for each.
    bytes(_REUSED_BLOCK)
    gc.freeze()
    gc.set_threshold(max(gc.get_threshold()[0], _COLLECT_AFTER))
    with asyncio.Runner(loop_factory=factory) as runner:
        return runner.run(main)


def log_to_stderr(level: str | None = None) -> None:
    """An app that has set up logging itself keeps its handlers, and its level unless one is given."""
    if level is not None and level.upper() not in logging.getLevelNamesMapping():
        raise ConfigError("--log-level is one of debug, info, warning, error")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log = logging.getLogger("tidegate")
    log.setLevel(level.upper() if level else log.level or logging.INFO)
