"""The demo, played once on a virtual clock."""

import io
from contextlib import closing

import looptime
import pytest
from rich.console import Console

from tidegate import Level
from tidegate.demo import show, story
from tidegate.demo.play import play
from tidegate.demo.views import LiveView


def virtually(main):
    with closing(looptime.new_event_loop(noop_cycles=0)) as loop:
        return loop.run_until_complete(main)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """It is run amid another app's settings, which must not reach it."""
    folder, frames = tmp_path_factory.mktemp("demo"), []
    (folder / "tidegate.toml").write_text("[sources.other]\npriority = 'high'\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("TIDEGATE_GROUP", "not a group")
        return frames, virtually(play(frames.append))


def shown(played, monkeypatch, encoding="utf-8", **options):
    async def again(on_frame):
        for frame in played[0]:
            on_frame(frame)
        return played[1]

    monkeypatch.setattr(show, "play", again)
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    virtually(show.show(Console(file=file, _environ={}, **options)))
    file.seek(0)
    return file.read()


def test_the_slowdown_pauses_reports_but_not_payments_and_it_all_recovers(played):
    frames, _ = played
    paused = [frame for frame in frames if frame.status.sources[1].handlers[0].paused]
    assert story.SLOW_FROM < paused[0].at < story.SLOW_UNTIL < paused[-1].at < story.LENGTH
    assert paused[0].status.dependencies[0].level >= Level.DEGRADED
    assert not any(frame.status.sources[0].handlers[0].paused for frame in frames)
    assert {source.handlers[0].level for source in frames[-1].status.sources} == {Level.NORMAL}


def test_quiet_tenants_pass_the_flood(played):
    flooded = [frame for frame in played[0] if story.FLOOD_AT + 2 <= frame.at <= story.SLOW_FROM]
    assert all(frame.status.sources[0].set_aside for frame in flooded)
    assert max(frame.waits["Tidegate"] for frame in flooded) < 0.5
    assert min(frame.waits["Hand-tuned"] for frame in flooded) > 1.5


def test_the_comparison_is_of_the_same_work_and_agrees_with_the_engine(played):
    frames, (tidegate, unprotected, tuned) = played
    assert tidegate.sent == unprotected.sent == tuned.sent == len(story.arrivals())
    assert tidegate.finished == tidegate.sent == sum(source.handled for source in frames[-1].status.sources)
    assert tuned.finished == tuned.sent
    assert tuned.timeouts == 0
    assert tidegate.timeouts < unprotected.timeouts
    assert tidegate.quiet_p99 * 3 < min(unprotected.quiet_p99, tuned.quiet_p99)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_pipe_gets_plain_lines(played, monkeypatch, encoding):
    text = shown(played, monkeypatch, encoding)
    assert "\x1b" not in text
    assert all(chapter in text for _, chapter in story.CHAPTERS)
    assert "reports paused" in text
    assert f"{played[1][1].timeouts:,}" in text.partition("timed out")[2].splitlines()[0]


@pytest.mark.parametrize(("width", "encoding"), [(80, "utf-8"), (30, "ascii")])
def test_a_terminal_gets_the_live_view(played, monkeypatch, width, encoding):
    text = shown(played, monkeypatch, encoding, force_terminal=True, width=width, height=24)
    assert text.count("Concurrency limit") >= len(played[0])


def test_the_live_view_fits_a_small_terminal(played):
    console = Console(width=80)
    assert len(console.render_lines(LiveView(played[0]))) < 24
