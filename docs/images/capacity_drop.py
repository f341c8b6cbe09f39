"""Simulates `capacity-drop`, and saves its plots as capacity-drop.svg beside this file."""

from pathlib import Path

from tidegate.simulation.plots import dependency_plots, svg
from tidegate.simulation.run import simulate
from tidegate.simulation.scenario import load_scenario

result = simulate(load_scenario("capacity-drop")).dependencies["api"]
Path(__file__).with_name("capacity-drop.svg").write_text(svg(dependency_plots(result)), encoding="utf-8")
