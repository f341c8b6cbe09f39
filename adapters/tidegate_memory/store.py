"""Everything that a real broker would keep. Connections come and go around it."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from tidegate.broker import Source
from tidegate_memory.log import Log
from tidegate_memory.progress import Progress
from tidegate_memory.subscription import MemorySubscription

Inbox = asyncio.Queue[tuple[str, bytes | None] | None]
"""One listener's broadcasts, and `None` when its connection ends."""


@dataclass
class Group:
    progress: dict[tuple[str, str | None], Progress] = field(default_factory=dict)
    """By source and replay name."""
    kept: dict[str, bytes] = field(default_factory=dict)
    listeners: dict[Inbox, object] = field(default_factory=dict)
    """Each with the connection that it listens on."""


class Store:
    def __init__(self, partitions: int) -> None:
        self.logs: dict[str, Log] = {}
        self.groups: defaultdict[str, Group] = defaultdict(Group)
        self.members: defaultdict[Progress, list[MemorySubscription]] = defaultdict(list)
        self._partitions = partitions

    def log(self, name: str) -> Log:
        if name not in self.logs:
            self.logs[name] = Log(name, self._partitions)
        return self.logs[name]

    def progress(self, group: Group, source: Source) -> Progress:
        replay = source.replay
        key = source.name, None if replay is None else replay.name
        if key not in group.progress:
            if replay is None:
                group.progress[key] = Progress(self.log(source.name))
            else:
                live = self.progress(group, Source(source.name))
                group.progress[key] = Progress(self.log(replay.queue or source.name), replay, live)
        return group.progress[key]
