"""Puts the demo on a terminal, or into a pipe."""

from rich.console import Console
from rich.live import Live

from tidegate.demo import story
from tidegate.demo.play import Frame, play
from tidegate.demo.views import LiveView, comparison, log_line, plain_line

_LINE_EVERY = 2.0


async def show(console: Console) -> None:
    frames: list[Frame] = []

    def draw(frame: Frame) -> None:
        frames.append(frame)
        live.update(LiveView(frames), refresh=True)

    def write(frame: Frame) -> None:
        lines = [log_line(*line) for line in frame.log]
        lines += [log_line(at, f"== {text}") for at, text in story.CHAPTERS if at == frame.at]
        if frame.at and not frame.at % _LINE_EVERY:
            lines.append(plain_line(frame))
        for line in lines:
            console.out(line, highlight=False)

    if console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            results = await play(draw)
    else:
        results = await play(write)
    console.print(comparison(results))
