"""The ledger, folded as it grows into what the checker and the scenarios ask about."""

from collections import Counter, defaultdict

from .ledger import Kind

# A worker cannot know an outage from bad messages until this many in a row fail for the first time.
_EVIDENCE = 20


class Account:
    def __init__(self, ledger, scripts):
        self.first_start = {}
        self.first_finish = {}
        """Times by serial, in the ledger's order."""
        self.repeats = 0
        """Finishes after a message's first."""
        self.overlaps = []
        """Each start while its key was running, with the running call's start."""
        self.overcharged = []
        """Each start with more attempts behind it than failures of its own, and how many more."""
        self.outcomes = defaultdict(Counter)
        """By process."""
        self.unproven = Counter()
        """By serial, its failures in an outage that the worker could not yet know of."""
        self._ledger = ledger
        self._scripts = scripts
        self._failures = Counter()
        self._failed = set()
        self._streaks = Counter()
        self._running = {}
        """By key, the starts of the calls that nobody may overlap."""
        self._disturbed = Counter()
        self._frozen = set()

    def update(self):
        for event in self._ledger.news():
            if event.kind == Kind.STARTED:
                self._started(event)
            elif event.kind < Kind.DISTURBED:
                self._ended(event)
            elif event.kind == Kind.DISTURBED:
                self._disturbed[event.pid] += 1
                self._running = {key: call for key, call in self._running.items() if call.pid != event.pid}
            elif event.kind == Kind.CALM:
                self._disturbed[event.pid] -= 1
            else:
                self._frozen.add(event.pid)
        return self

    def _started(self, event):
        self.first_start.setdefault(event.serial, event.time)
        if (excess := event.attempt - 1 - self._failures.get(event.serial, 0)) > 0:
            self.overcharged.append((event, excess))
        script = self._scripts[event.serial]
        if event.pid in self._frozen:
            # It was stopped between the decision to start this call and the handler's first line.
            self._frozen.remove(event.pid)
        elif script.key is not None:
            key = script.tenant, script.key
            if running := self._running.get(key):
                self.overlaps.append((event, running))
            if not self._disturbed.get(event.pid):
                self._running[key] = event

    def _ended(self, event):
        self.outcomes[event.pid][event.kind] += 1
        script = self._scripts[event.serial]
        running = self._running.get(key := (script.tenant, script.key))
        if running and (running.pid, running.serial) == (event.pid, event.serial):
            del self._running[key]
        if event.kind == Kind.FINISHED:
            self._streaks[event.pid] = 0
            self.repeats += event.serial in self.first_finish
            self.first_finish.setdefault(event.serial, event.time)
        elif event.kind == Kind.FAILED:
            self._failures[event.serial] += 1
        elif event.kind == Kind.MET_OUTAGE:
            self._streaks[event.pid] += event.serial not in self._failed
            if self._streaks[event.pid] <= _EVIDENCE:
                self.unproven[event.serial] += 1
        if event.kind in (Kind.FAILED, Kind.MET_OUTAGE):
            self._failed.add(event.serial)
