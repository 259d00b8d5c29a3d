"""The dashboard and the alert rules, against a real Prometheus that scrapes a server under load."""

import json
import math
import os
import re
import signal
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
import yaml

import thunkd
from tests.deploy.daemons import (
    DEPLOY_DIRECTORY,
    LOOPBACK,
    fetch_url,
    find_free_port,
    run_daemon,
    run_program,
    wait_until,
)
from tests.service import modules
from tests.service.servers import Server

ALERTS = DEPLOY_DIRECTORY / "monitoring" / "alerts.yml"
ALERT_CASES = Path(__file__).with_name("alert_cases.yml")
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((DEPLOY_DIRECTORY / "monitoring" / "dashboard.json").read_text())["panels"]


def test_every_alert_fires_when_it_should_and_not_before():
    run_program("promtool", "test", "rules", ALERT_CASES)
    cases = [case for test in yaml.safe_load(ALERT_CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == {rule["alert"] for rule in RULES}


def generate_load(server, iteration):
    ones = np.ones(4, np.float32)
    with server.connect() as client:
        for _ in range(2):
            executable = client.compile(modules.make_affine(scale=iteration + 2))
        for _ in range(20):
            assert executable(client.put(ones), ones)[0].tolist() == [iteration + 3] * 4
        with pytest.raises(thunkd.InvalidModuleError):
            client.compile("HloModule broken")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("monitored")) as server:
        yield server


@pytest.fixture(scope="module")
def query(server):
    """Runs PromQL queries on a Prometheus with Compose's configuration, which has scraped `server` through a worker
    restart and some load.
    """
    config = (DEPLOY_DIRECTORY / "compose" / "prometheus.yml").read_text()
    config = (
        config.replace("thunkd:7071", server.metrics_address).replace("15s", "1s").replace("alerts.yml", str(ALERTS))
    )
    (server.directory / "prometheus.yml").write_text(config)
    address = f"{LOOPBACK}:{find_free_port()}"

    def query(expression):
        response = fetch_url(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        return [float(series["value"][1]) for series in json.loads(response)["data"]["result"]]

    def wait_for_a_scrape():
        total = server.get_metric("requests_total")
        wait_until(lambda: query("sum(thunkd_requests_total)") == [total], "a scrape")

    flags = ["--config.file=prometheus.yml", f"--web.listen-address={address}", "--storage.tsdb.path=data"]
    with run_daemon(server.directory, "prometheus", *flags, ready=lambda: fetch_url(f"http://{address}/-/ready")):
        wait_for_a_scrape()
        os.kill(server.get_worker_pid(), signal.SIGKILL)
        wait_until(lambda: server.get_metric("worker_restarts_total") and server.is_ready(), "a new worker")
        for iteration in range(3):
            generate_load(server, iteration)
            wait_for_a_scrape()
        yield query


def query_panel(panel, query):
    expressions = (target["expr"].replace("$__rate_interval", "10m") for target in panel["targets"])
    return [query(expression.replace("$instance", ".*")) for expression in expressions]


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_panel_has_data(query, panel):
    is_idle_now = panel["title"] in (
        "Queue depth",
        "Sessions and handles",
        "Device memory",
        "Cache evictions and faults",
    )
    for values in query_panel(panel, query):
        assert any(math.isfinite(value) and (value > 0 or is_idle_now) for value in values)


def test_the_alerts_watch_series_that_exist_and_none_fires(query):
    selectors = {
        selector for rule in RULES for selector in re.findall(r"\b(?:thunkd_\w+|up\b)(?:{[^}]*})?", rule["expr"])
    }
    assert [selector for selector in selectors if not query(selector)] == []
    assert not query('ALERTS{alertstate="firing"}')


def test_the_log_is_json_and_requests_carry_an_id(server, query):
    assert all(json.loads(line)["message"] for line in server.log_path.read_text().splitlines())
    ids = [
        event["request_id"] for message in ("compiled", "request failed") for event in server.get_log_events(message)
    ]
    assert len(set(ids)) == len(ids) >= 6
