"""Runs the demo, and saves what it leaves on the screen as demo.svg beside this file."""

import asyncio
import re
from pathlib import Path

from rich.console import Console

from tidegate.demo.play import play
from tidegate.demo.views import LiveView, comparison

frames = []
results = asyncio.run(play(frames.append))
console = Console(record=True, width=94, markup=False, highlight=False)
console.print(LiveView(frames), comparison(results))
# Without the web font, the picture fetches nothing.
picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="tidegate demo"), flags=re.DOTALL)
Path(__file__).with_suffix(".svg").write_text(picture, encoding="utf-8")
