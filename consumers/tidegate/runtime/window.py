"""How far to read ahead."""

import math

# A quarter of a second of work covers a fetch's round trip and a tick, and is little to give back.
_AHEAD = 0.25
_LEAST = 64
# More jobs than this outgrow the processor's cache, and cost a third more each. The rest of a fast
# source's read-ahead stays with the adapter.
_MOST_AHEAD = 500
_LEAST_AT_ANY_LEVEL = 4
# Shrinking may cost the adapter a new consumer, so it waits this long.
_SHRINK_AFTER = 1.0
_LONGEST_LEAD = 2.0


class Window:
    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.size = 0
        """How many messages from the source may be held, running ones included."""
        self.step = 1
        """The fewest worth fetching."""
        self.requested = 0
        """What the adapter was last told."""
        self.rate = 0.0
        """Messages that leave the buffer each second."""
        self.extra = 0.0
        """Added while the buffer is full of messages that cannot run."""
        self._passing = 0.0
        self._lead = 0.0
        self._needed_at = -math.inf

    def measure(self, rate: float, diverted_rate: float) -> None:
        """Quick up and slower down, because too small a window would hide the rate that it holds back."""
        self.rate = max(rate, 0.8 * self.rate + 0.2 * rate)
        self._passing = max(diverted_rate, 0.8 * self._passing)
        self._lead *= 0.95

    def hold_for(self, seconds: float) -> None:
        """Messages need this long in the buffer before they can run. Twice that lets the rate grow."""
        self._lead = 2 * min(seconds, _LONGEST_LEAD)

    def widen(self, up_to: float) -> None:
        self.extra = max(self.extra, min(up_to, self.cap, max(_LEAST, 2 * self.extra)))

    def narrow(self) -> None:
        self.extra *= 0.95

    def fit(
        self, now: float, running: int, share: float, least: int, recalled: int, mean_time: float
    ) -> None:
        """`share` is the policy's, and `least` what batches and probes need whatever it says.

        An adapter's read-ahead counts every held message, so those `recalled` from lanes come on top.
        """
        least += int(share * self.rate * self._lead)
        # Long work is better left where another worker can take it.
        floor = _LEAST / max(1.0, mean_time)
        ahead = max(_LEAST_AT_ANY_LEVEL, share * max(floor, self.rate * _AHEAD, running / 2))
        in_all = running + ahead + self.extra + least
        ahead = min(ahead, share * _MOST_AHEAD + _LEAST_AT_ANY_LEVEL)
        self.size = min(self.cap, int(running + ahead + self.extra) + least)
        self.step = max(1, min(self.size - running, int(ahead)) // 3)
        wanted = min(self.cap, _rounded_up(in_all + self._passing * _AHEAD)) + _rounded_up(recalled)
        if wanted >= self.requested:
            self._needed_at = now
        if wanted > self.requested or now - self._needed_at > _SHRINK_AFTER:
            self.requested = wanted

    def shut(self) -> None:
        self.size = self.requested = 0


def _rounded_up(count: float) -> int:
    """To a power of two, so that the adapter hears of few changes."""
    return 1 << math.ceil(math.log2(count)) if count else 0
