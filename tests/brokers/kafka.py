"""Apache Kafka as a child process."""

from collections.abc import Mapping, Sequence

from . import install
from .native import NativeBroker
from .ports import HOST, free_port
from .process import Daemon, run

SINGLE_NODE_SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    # The default, 128 MiB, would take a quarter of the heap.
    "log.cleaner.dedupe.buffer.size": 16 << 20,
}

# Leave the processor to the code under test: one collector thread, and the quick compiler only.
LIGHT_JVM = ("-Xms128m", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")

# The same for every node, so that nodes given the same `controller.quorum.voters` form a cluster.
_CLUSTER_ID = "dGlkZWdhdGUtdGVzdGluZw"


class NativeKafka(NativeBroker):
    """One node that is both broker and controller.

    `settings` go into server.properties. `format_args` go to the storage tool before the first start,
    as `--add-scram` must.
    """

    ready_line = "Kafka Server started"

    def __init__(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        format_args: Sequence[str] = (),
        java_options: Sequence[str] = LIGHT_JVM,
    ) -> None:
        self._java = [install.java(), *java_options, "-cp", install.kafka_jars() / "*"]
        self._format_args = format_args
        super().__init__(settings)
        self.controller_port = free_port()

    @property
    def url(self) -> str:
        return f"kafka://{HOST}:{self.port}"

    def _launch(self) -> Daemon:
        data = self.folder / "data"
        properties = self.folder / "server.properties"
        defaults = {
            **SINGLE_NODE_SETTINGS,
            "controller.quorum.voters": f"1@{HOST}:{self.controller_port}",
            "listeners": f"PLAINTEXT://{HOST}:{self.port},CONTROLLER://{HOST}:{self.controller_port}",
            "log.dirs": data,
        }
        self._write_settings(properties, defaults)
        if not (data / "meta.properties").exists():
            format_storage = ["kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", properties]
            run([*self._java, *format_storage, *self._format_args])
        return Daemon("Kafka", [*self._java, "kafka.Kafka", properties], self.log)
