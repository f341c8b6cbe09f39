"""The offset tracker against a model, through commits, crashes and handovers. No broker."""

from aiokafka.record.default_records import DefaultRecord
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from pyroaring import BitMap64

from tidegate.history import SUSPECTED, History
from tidegate_kafka import state
from tidegate_kafka.histories import Histories
from tidegate_kafka.progress import SUSPECTS, Progress
from tidegate_kafka.protocol import Partition

PARTITION = Partition("orders", 0)
END = 60


def records(offsets):
    return [DefaultRecord(offset, 0, 0, None, b"", []) for offset in offsets]


def fresh(end=END):
    return Progress(
        PARTITION, state.State("id", 0, BitMap64(), Histories(), False, BitMap64()), end, copies=False
    )


def successor(progress, end=END):
    stored = progress.state()
    return Progress(PARTITION, state.unpack(state.pack(stored), stored.offset), end, copies=False)


def read(progress, offsets, stop):
    pending = progress.pending(records(offsets))
    progress.advance(pending, stop)
    return progress.messages(pending)


class Tracker(RuleBasedStateMachine):
    @initialize(log=st.sets(st.integers(0, END - 1)))
    def begin(self, log):
        self.log = sorted(log)
        self.progress = fresh()
        self.held, self.finished, self.histories = set(), set(), {}
        self.commit()

    @rule(span=st.integers(1, 20))
    def deliver(self, span):
        start = self.progress.next_pending(self.progress.position)
        stop = min(start + span, END)
        messages = read(self.progress, [offset for offset in self.log if start <= offset < stop], stop)
        due = [offset for offset in self.log if offset < stop and offset not in self.finished | self.held]
        assert [message.offset for message in messages] == due
        for message in messages:
            known = self.histories.get(message.offset)
            assert message.history == known or (known is None and message.history == SUSPECTED)
        self.held.update(due)

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def settle(self, data):
        for offset in data.draw(st.sets(st.sampled_from(sorted(self.held)))):
            self.progress.settled.append(offset)
            self.held.remove(offset)
            self.finished.add(offset)

    @precondition(lambda self: self.held)
    @rule(data=st.data(), attempts=st.integers(1, 9))
    def remember(self, data, attempts):
        offset = data.draw(st.sampled_from(sorted(self.held)))
        self.histories[offset] = History(attempts)
        self.progress.remember(offset, History(attempts))

    @rule()
    def commit(self):
        stored = self.progress.state()
        assert stored.histories.keys() == self.histories.keys() - self.finished
        self.stored = state.pack(stored), stored.offset, set(self.finished), dict(self.histories)

    @rule(clean=st.booleans())
    def change_owner(self, clean):
        if clean:
            self.progress.hand_over(used=True)
            self.commit()
        snapshot, offset, finished, histories = self.stored
        self.progress = Progress(PARTITION, state.unpack(snapshot, offset), END, copies=False)
        assert self.progress.after_death != clean
        self.held, self.finished, self.histories = set(), set(finished), dict(histories)
        self.commit()

    @invariant()
    def the_committed_offset_alone_loses_nothing(self):
        _, offset, finished, _ = self.stored
        assert all(each in finished for each in self.log if each < offset)


TestTracker = Tracker.TestCase


def test_a_death_casts_suspicion_on_the_first_records_that_existed():
    total = 3 * SUSPECTS
    for end, count in (10, 10), (total, SUSPECTS):
        messages = read(successor(fresh(), end), range(total), total)
        assert [each.offset for each in messages if each.history == SUSPECTED] == list(range(count))


def test_a_death_behind_a_flood_casts_suspicion_there_too():
    total = 5 * SUSPECTS
    progress = fresh()
    read(progress, range(total), total)
    progress.aside.add_range(0, total - 1)
    messages = read(successor(progress, total), range(total), total)
    assert messages[-1].history == SUSPECTED
    assert messages[-2].history is None
