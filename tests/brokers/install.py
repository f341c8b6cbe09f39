"""Downloads the brokers, once, into the user's cache folder."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from .errors import BrokerFailed, BrokerUnavailable
from .process import run

KAFKA_VERSION = "4.4.0"
RABBITMQ_VERSION = "4.2"

_DOWNLOAD_TIMEOUT = 900

_POM = f"""\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>tidegate</groupId>
  <artifactId>test-broker</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""


def java() -> str:
    """Return the path of a Java that is new enough for Kafka."""
    path = _require("java", needed_by="Kafka", install="Java 17 or newer, and Maven")
    try:
        version = re.search(r"\d+", run([path, "--version"]))
    except BrokerFailed:  # Java 8 does not know --version, and macOS has a stub in place of a missing Java.
        version = None
    if version is None or int(version[0]) < 17:
        raise BrokerUnavailable(f"Kafka did not run: {path} is too old or broken. Install Java 17 or newer.")
    return path


def kafka_jars() -> Path:
    """Return the folder that holds Kafka's class path."""

    def download(folder: Path) -> None:
        maven = _require("mvn", needed_by="Kafka", install="Maven and Java 17 or newer")
        java()
        folder.mkdir()
        pom = folder / "pom.xml"
        pom.write_text(_POM)
        goal = ["dependency:copy-dependencies", "-DoutputDirectory=libs"]
        run([maven, "--batch-mode", "--quiet", "--file", pom, *goal], timeout=_DOWNLOAD_TIMEOUT)

    return _cached(f"kafka-{KAFKA_VERSION}", download) / "libs"


def rabbitmq_prefix() -> Path:
    """Return the conda environment that holds RabbitMQ and Erlang."""

    def download(folder: Path) -> None:
        micromamba = _require("micromamba", needed_by="RabbitMQ", install="micromamba")
        package = ["--override-channels", "--channel", "conda-forge", f"rabbitmq-server={RABBITMQ_VERSION}"]
        run([micromamba, "create", "--yes", "--prefix", folder, *package], timeout=_DOWNLOAD_TIMEOUT)

    return _cached(f"rabbitmq-{RABBITMQ_VERSION}", download)


def _require(program: str, *, needed_by: str, install: str) -> str:
    if path := shutil.which(program):
        return path
    raise BrokerUnavailable(f"{needed_by} did not run: {program} is not on PATH. Install {install}.")


def _cached(name: str, download: Callable[[Path], None]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tidegate-tests"
    folder = cache / name
    # A conda environment cannot be moved, so it is built in place and marked when it is whole.
    complete = folder / ".complete"
    if complete.exists():
        return folder
    if os.name != "posix":
        raise BrokerUnavailable(f"{name} did not run: native brokers need Linux or macOS.")
    import fcntl

    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            download(folder)
            complete.touch()
    return folder
