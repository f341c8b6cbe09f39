"""What the sources of one consumer group share in a process."""

from tidegate_kafka.cluster import Cluster
from tidegate_kafka.commits import Commits
from tidegate_kafka.fetcher import Fetcher
from tidegate_kafka.group import Group
from tidegate_kafka.producer import Producer


class Member:
    def __init__(self, cluster: Cluster, producer: Producer, group: str, instance: str | None) -> None:
        self.cluster = cluster
        self.producer = producer
        self.group = Group(cluster, group, instance)
        self.commits = Commits(cluster, producer, self.group)
        self.fetcher = Fetcher(cluster, group)

    async def close(self) -> None:
        await self.fetcher.close()
        await self.commits.close()
        await self.group.close()
