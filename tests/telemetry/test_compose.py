"""The dashboard against a real Prometheus that scrapes a real worker, and the deployment files."""

import asyncio
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.brokers.ports import HOST, free_port, is_listening
from tests.brokers.process import Daemon, run
from tests.rigs.waiting import eventually
from tests.telemetry.prometheus import promtool, server
from tests.telemetry.support import get, request
from tidegate.settings import Settings, load_settings
from tidegate.telemetry.catalog import METRICS

# The first run downloads the programs.
pytestmark = pytest.mark.timeout(900)

COMPOSE = Path(__file__).parents[2] / "compose"
DASHBOARD = json.loads((COMPOSE / "grafana/tidegate.json").read_text())
VARIABLES = {"$group": "g", "$source": ".*", "$__rate_interval": "1m"}


@pytest.fixture
def prometheus(tmp_path):
    """Its port, and the port that it scrapes. It runs compose's own configuration, sped up."""
    port, target = free_port(), free_port()
    config = yaml.safe_load((COMPOSE / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(COMPOSE / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"{HOST}:{target}"]}]
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    command = [server(), "--config.file=prometheus.yml", f"--web.listen-address={HOST}:{port}"]
    daemon = Daemon("Prometheus", command, tmp_path / "log")
    try:
        daemon.wait_until(lambda: is_listening(port) and request(port, "/-/ready")[0] == 200)
        yield port, target
    finally:
        daemon.kill()


async def api(port, path, **parameters):
    code, text = await get(port, f"/api/v1/{path}?{urlencode(parameters)}")
    assert code == 200, text
    return json.loads(text)["data"]


def filled(query):
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], query)


async def test_every_query_finds_data_and_every_rule_runs(app, memory, prometheus):
    port, target = prometheus
    app.configure(metrics=target)
    db = app.dependency("db", max_concurrency=4)

    @app.handler("payments", uses=db, tenant="key", order_by=None)
    async def charge(body: int):
        await asyncio.sleep(0.05)
        if body % 20 == 0:
            raise OSError

    @app.handler("garbled")
    async def garbled(body: int): ...

    for number in range(5000):
        memory.append("payments", b"%d" % number, b'a "flood"\n')
    for _ in range(200):
        memory.append("garbled", b"?")
    empty = {filled(one["expr"]) for panel in DASHBOARD["panels"] for one in panel.get("targets", ())}
    assert len(empty) > 20

    async def all_found():
        for query in list(empty):
            if any(one["value"][1] != "NaN" for one in (await api(port, "query", query=query))["result"]):
                empty.remove(query)
        return not empty

    async def scraped():
        return (await api(port, "query", query="count_over_time(tidegate_connected[1m]) > 1"))["result"]

    async with app.running():
        await eventually(scraped, "two scrapes")
        await eventually(all_found, lambda: f"data for {empty}")
        text = (await get(target, "/metrics"))[1]

    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
        assert await api(port, f"label/{label}/values", **{"match[]": series})
    groups = (await api(port, "rules"))["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}
    command = [promtool(), "check", "metrics"]
    lint = await asyncio.to_thread(subprocess.run, command, input=text, capture_output=True, text=True)
    assert (lint.returncode, lint.stderr) == (0, "")


def test_the_rules_name_only_metrics_and_labels_that_exist():
    selectors = re.findall(r"tidegate_(\w+)(?:\{(.*?)\})?", (COMPOSE / "alerts.yml").read_text())
    assert selectors
    for name, matchers in selectors:
        assert set(re.findall(r"(\w+)[=!]", matchers)) <= set(METRICS[name].labels)


def test_prometheus_accepts_its_configuration():
    assert "SUCCESS" in run([promtool(), "check", "config", COMPOSE / "prometheus.yml"])


def test_compose_publishes_on_loopback_and_mounts_files_that_exist():
    for service in yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        assert all((COMPOSE / volume.partition(":")[0]).is_file() for volume in service.get("volumes", ()))


def test_the_pods_settings_load_and_fit_its_port_and_grace_period(monkeypatch):
    pod = next(yaml.safe_load_all((COMPOSE / "kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "memory://"))
    settings = load_settings(Settings())
    assert settings.metrics[1] == container["ports"][0]["containerPort"]
    assert pod["terminationGracePeriodSeconds"] >= settings.grace + 15
