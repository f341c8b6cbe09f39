"""RabbitMQ as a child process."""

import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Self

from . import install
from .errors import BrokerFailed
from .native import NativeBroker
from .ports import HOST, free_port, is_listening
from .process import Daemon, run

# An idle Erlang scheduler spins before it sleeps, which starves the tests on a small machine.
NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"
_ERLANG_FLAGS = f"{NO_BUSY_WAIT} -kernel inet_dist_use_interface {{127,0,0,1}}"


class NativeRabbitMQ(NativeBroker):
    """One node, with the user guest/guest.

    `settings` go into rabbitmq.conf. A node made with `peer=other` shares that node's cookie and port
    mapper, so the two can be clustered; start `other` first and close it last.
    """

    ready_line = "Server startup complete"

    def __init__(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        plugins: Sequence[str] = (),
        peer: Self | None = None,
    ) -> None:
        self._prefix = install.rabbitmq_prefix()
        super().__init__(settings)
        self.node = f"rabbit{self.port}@localhost"
        self._dist_port = free_port()
        self._cookie: str = peer._cookie if peer else secrets.token_hex(16)
        self._epmd_port: int = peer._epmd_port if peer else free_port()
        self._epmd: Daemon | None = None
        (self.folder / "enabled_plugins").write_text(f"[{','.join(plugins)}].\n")
        cookie = self.folder / ".erlang.cookie"
        cookie.write_text(self._cookie)
        cookie.chmod(0o400)

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@{HOST}:{self.port}/"

    def ctl(self, *args: str) -> str:
        """Run rabbitmqctl against this node and return what it prints."""
        return run([self._prefix / "bin" / "rabbitmqctl", "--quiet", *args], env=self._environment())

    def evaluate(self, expression: str) -> None:
        """Run Erlang in this node. That takes milliseconds, where rabbitmqctl takes seconds."""
        program = self._prefix / "lib" / "erlang" / "bin" / "erl_call"
        command = [program, "-address", f"{HOST}:{self._dist_port}", "-R", "-c", self._cookie, "-e"]
        if not (answer := run(command, stdin=f"{expression}.\n")).startswith("{ok,"):
            raise BrokerFailed(f"{expression} gave {answer}")

    def alarm(self, on: bool) -> None:
        """Raise or clear a memory alarm."""
        self.evaluate(
            f"vm_memory_monitor:set_vm_memory_high_watermark({'{absolute, 1}' if on else 0.6}), "
            f"{'[_]' if on else '[]'} = rabbit_alarm:get_alarms()"
        )

    def limit_connections(self, user: str, most: int = -1) -> None:
        """The default lifts the limit."""
        limits = f'#{{<<"max-connections">> => {most}}}'
        self.evaluate(
            f'ok = rabbit_auth_backend_internal:set_user_limits(<<"{user}">>, {limits}, <<"test">>)'
        )

    def close(self) -> None:
        super().close()
        if self._epmd is not None:
            self._epmd.kill()
            self._epmd = None

    def _launch(self) -> Daemon:
        defaults = {
            "listeners.tcp.1": f"{HOST}:{self.port}",
            "distribution.listener.interface": HOST,
            "log.console": True,
            "log.file": False,
        }
        self._write_settings(self.folder / "rabbitmq.conf", defaults)
        env = self._environment()
        # Left alone, Erlang starts a detached port mapper that nothing would ever stop.
        if not is_listening(self._epmd_port):
            self._epmd = Daemon("epmd", [self._prefix / "bin" / "epmd"], self.folder / "epmd.log", env)
            self._epmd.wait_until(lambda: is_listening(self._epmd_port))
        return Daemon("RabbitMQ", [self._prefix / "bin" / "rabbitmq-server"], self.log, env)

    def _environment(self) -> dict[str, str]:
        return {
            "PATH": f"{self._prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "CONDA_PREFIX": str(self._prefix),
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_FLAGS": _ERLANG_FLAGS,
            # The command-line tools are Erlang nodes with listeners of their own, and overwrite ERL_FLAGS.
            "RABBITMQ_CTL_ERL_ARGS": _ERLANG_FLAGS,
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self._dist_port),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
            "RABBITMQ_PID_FILE": str(self.folder / "server.pid"),
        }
