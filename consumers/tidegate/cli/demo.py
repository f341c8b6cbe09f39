"""`tidegate demo`"""

lazy from rich.console import Console

lazy from tidegate.cli.loading import run_async
lazy from tidegate.demo.show import show


def demo() -> None:
    """Watch Tidegate meet a backlog, a noisy tenant and a slow database. Takes 30 s, and needs no broker."""
    run_async(show(Console(markup=False, highlight=False)))
