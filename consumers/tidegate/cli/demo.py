"""`tidegate demo`"""


def demo() -> None:
    """Watch Tidegate meet a backlog, a noisy tenant and a slow database. Takes 30 s, and needs no broker."""
    from rich.console import Console

    from tidegate.cli.loading import run_async
    from tidegate.demo.show import show

    run_async(show(Console(markup=False, highlight=False)))
