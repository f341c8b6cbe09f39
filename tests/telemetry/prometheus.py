"""A real Prometheus and its promtool, downloaded once like the brokers."""

import shutil

from tests.brokers.install import _DOWNLOAD_TIMEOUT, _cached, _require
from tests.brokers.process import run

VERSION = "2.34"


def server():
    def download(folder):
        micromamba = _require("micromamba", needed_by="Prometheus", install="micromamba")
        package = ["--override-channels", "--channel", "conda-forge", f"prometheus={VERSION}"]
        run([micromamba, "create", "--yes", "--prefix", folder, *package], timeout=_DOWNLOAD_TIMEOUT)

    return _cached(f"prometheus-{VERSION}", download) / "bin/prometheus"


def promtool():
    """conda-forge's build leaves it out. Debian's is unpacked, since installing it would start a server."""

    def download(folder):
        apt = _require("apt-get", needed_by="The alert rules' tests", install="Prometheus's promtool")
        lists = folder / "lists"
        (lists / "partial").mkdir(parents=True)
        own = ["-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={lists}"]
        run([apt, *own, "update"], timeout=_DOWNLOAD_TIMEOUT)
        # Newer releases give it a package of its own.
        package = "promtool" if run(["apt-cache", *own, "pkgnames", "promtool"]).strip() else "prometheus"
        run(["env", "--chdir", lists, apt, *own, "download", package], timeout=_DOWNLOAD_TIMEOUT)
        run(["dpkg-deb", "--extract", *lists.glob("*.deb"), folder])
        shutil.rmtree(lists)

    return shutil.which("promtool") or _cached("promtool", download) / "usr/bin/promtool"
