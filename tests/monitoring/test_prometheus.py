"""A real Prometheus watches a loaded server lose a worker."""

import contextlib
import itertools
import json
import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from string import Template
from types import SimpleNamespace

import psutil
import pytest

from tests import prediction_blocks
from tests.monitoring.exposition import PATHS, Scrape, ServerWithKey
from tests.monitoring.prometheus import running_prometheus, scrape_jobs
from tests.monitoring.shipped import ALERTS, DASHBOARD, METRICS_PAGE, PANELS
from tests.serving.harness import random_tokens, wait_until

RANKS = 3
CLIENTS = 6
# The one server is scraped as three, which must not be added up.
ALIASES = {
    "pod": {"job": "chat", "namespace": "models"},
    "same-job-elsewhere": {"job": "chat", "namespace": "staging"},
    "no-namespace": {"job": "any name"},
}
METRIC_NAME = re.compile(r"\b(?:vllm:|conclave_|http_requests_)\w+")


@contextlib.contextmanager
def under_load(server):
    done = threading.Event()

    def client(index):
        for turn in itertools.count():
            prompt = random_tokens(40) + random_tokens(9, seed=CLIENTS * turn + index)
            # So hot that some of a random block's drafts are right.
            choice = server.complete(prompt, max_tokens=40, temperature=8, seed=turn)
            assert len(choice["token_ids"]) == 40
            if done.is_set():
                return

    with ThreadPoolExecutor(CLIENTS) as pool:
        results = pool.map(client, range(CLIENTS))
        try:
            yield
        finally:
            done.set()
        list(results)


def wait_for_two_scrapes(prometheus):
    """A rate needs two samples."""
    for _ in range(2):
        since = time.time()
        wait_until(lambda since=since: prometheus.query(f"min(timestamp(up)) > {since}"))


@pytest.fixture(scope="module")
def watched(new_launcher, prometheus_binary, tmp_path_factory):
    folder = prediction_blocks.build("glm4-moe", tmp_path_factory.mktemp("model"))
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    with new_launcher() as launcher:
        # The name needs escaping in a label.
        flags = ("--speculative-config", speculation, "--served-model-name", 'a "b" \\ {c}')
        # With a key, the rules and the panels must take some series from the other job.
        key = ServerWithKey.KEY
        server = ServerWithKey(
            launcher.start_serving(folder, *flags, "--api-key", key, ranks=RANKS)
        )
        jobs = [
            job
            for name, labels in ALIASES.items()
            for job in scrape_jobs(server, name, labels, key)
        ]
        data = tmp_path_factory.mktemp("prometheus")
        with running_prometheus(prometheus_binary, data, jobs) as prometheus:
            with under_load(server):
                wait_until(lambda: server.metric("request_success_total", finished_reason="length"))
                wait_for_two_scrapes(prometheus)
                victim = server.ranks()[1]["pid"]
                psutil.Process(victim).kill()
                wait_until(lambda: Scrape(server).value("conclave_recoveries_total") > 0)
                wait_until(lambda: {rank["state"] for rank in server.ranks()} == {"ready"})
                wait_for_two_scrapes(prometheus)
            server.wait_until_idle()
            wait_for_two_scrapes(prometheus)
            yield SimpleNamespace(server=server, prometheus=prometheus)


def choose_variables(prometheus, alias):
    """Fills the variables in turn, as Grafana does, taking the alias's labels among the choices."""
    # The window covers the whole run.
    values = {"__rate_interval": "10m"}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] != "query":
            continue
        name, query = variable["name"], Template(variable["query"]).substitute(values)
        choices = prometheus.label_values(
            *re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        )
        assert choices, query
        if name in ("namespace", "job"):
            # Grafana makes the empty string of a label that no series has.
            values[name] = ALIASES[alias].get(name, "")
            assert values[name] in choices or not values[name]
        else:
            values[name] = variable.get("allValue", choices[-1])
    return values


def panel_results(prometheus, values):
    for panel in PANELS:
        for target in panel["targets"]:
            yield panel, target, prometheus.query(Template(target["expr"]).substitute(values))


@pytest.mark.parametrize("alias", ALIASES)
def test_every_dashboard_query_returns_numbers_with_legends(watched, alias):
    values = choose_variables(watched.prometheus, alias)
    for panel, target, result in panel_results(watched.prometheus, values):
        where = panel["title"], target["refId"], result
        assert result, where
        assert all(math.isfinite(value) and value >= 0 for _, value in result), where
        in_legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        assert all(labels.keys() == in_legend for labels, _ in result), where


def test_the_dashboard_shows_one_server_and_its_loss(watched):
    values = choose_variables(watched.prometheus, "pod")
    shown = {
        (panel["title"], target["refId"]): {"".join(labels.values()): v for labels, v in result}
        for panel, target, result in panel_results(watched.prometheus, values)
    }
    assert shown["Server", "A"] == {"": 1}
    # The model is so small that one rank has room for every expert.
    assert shown["Spare ranks", "A"] == {"": RANKS - 1}
    assert shown["Ranks not ready", "A"] == {"": 0}
    assert shown["Rank health", "A"] == {"0": 1, "1": 1, "2": 1}
    # increase() extrapolates a little.
    assert {
        reason: round(count) for reason, count in shown["Lost ranks", "A"].items() if count
    } == {"disconnected": 1}
    assert round(shown["Epochs and recoveries", "B"]["0"]) == 1
    assert 0 < shown["Draft acceptance", "A"][""] < 1
    assert 0 < shown["Prefix cache hits", "A"][""] < 1
    assert len(shown["Rows/s by expert, all layers", "A"]) == 12


@pytest.mark.parametrize("variable", ["namespace", "job", "instance"])
def test_no_dashboard_query_shows_a_server_that_was_not_chosen(watched, variable):
    values = {**choose_variables(watched.prometheus, "pod"), variable: "another"}
    for panel, _, result in panel_results(watched.prometheus, values):
        assert result == [], panel["title"]


def test_every_metric_that_a_rule_names_exists(watched):
    named = {name for rule in ALERTS.values() for name in METRIC_NAME.findall(rule["expr"])}
    assert set() < named <= set(watched.prometheus.label_values('{namespace="models"}', "__name__"))


@pytest.mark.parametrize("alert", [name for name in ALERTS if name != "ConclaveTargetGone"])
def test_a_rule_joins_the_real_series_and_keeps_servers_apart(watched, alert):
    """With no thresholds left, only labels that fail to match can empty a rule."""
    unconditional = re.sub(r"(==|>=|>|<) [\d.]+", "!= -Inf", ALERTS[alert]["expr"])
    found = [labels for labels, _ in watched.prometheus.query(unconditional)]
    servers = {(labels["job"], labels.get("namespace")) for labels in found}
    assert servers == {(labels["job"], labels.get("namespace")) for labels in ALIASES.values()}
    summary = ALERTS[alert]["annotations"]["summary"]
    assert all(set(re.findall(r"\$labels\.(\w+)", summary)) <= labels.keys() for labels in found)


def test_one_loss_that_heals_fires_no_alert(watched):
    rules = [rule for group in watched.prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(ALERTS, "ok")
    assert watched.prometheus.query('last_over_time(ALERTS{alertstate="firing"}[10m])') == []


def test_promtool_objects_only_to_vllms_own_names(watched, promtool):
    scrape = Scrape(watched.server)
    findings = promtool("check", "metrics", text=scrape.text)[1].splitlines()
    names = [name for name in scrape.types if name.startswith("vllm:")]
    colons = [f"{name} metric names should not contain ':'" for name in names]
    suffix = 'vllm:iteration_tokens_total non-counter metrics should not have "_total" suffix'
    assert sorted(findings) == sorted([*colons, suffix])

    renamed = scrape.text.replace("vllm:", "vllm_").replace("iteration_tokens_total", "step_tokens")
    assert promtool("check", "metrics", text=renamed) == (0, "")
    assert promtool("check", "metrics", text=Scrape(watched.server, PATHS[1]).text) == (0, "")


def test_each_of_vllms_names_is_one_series(watched):
    # vLLM itself splits a name by these.
    splits = {"le", "finished_reason", "position", "reason", "source"}
    samples = [each for each in Scrape(watched.server).samples if each.name.startswith("vllm:")]
    keys = [(each.name, *(each.labels.get(label) for label in splits)) for each in samples]
    assert len(set(keys)) == len(keys) > 0
    assert not any(each.labels.keys() & {"rank", "group"} for each in samples)


def test_every_series_names_the_model_and_is_on_one_path(watched):
    main, experts = (Scrape(watched.server, path) for path in PATHS)
    samples = [s for s in main.samples + experts.samples if s.name != "http_requests_total"]
    common = {(s.labels["model_name"], s.labels["engine"]) for s in samples}
    assert common == {('a "b" \\ {c}', "0")}
    assert not main.types.keys() & experts.types.keys()


def test_nothing_about_routing_is_shown_without_the_key(watched):
    names = Scrape(watched.server, headers={}).types
    assert [name for name in names if "expert" in name] == ["conclave_rank_expert_bytes"]


def test_the_documentation_lists_exactly_what_is_exported(watched):
    documented, kind = {}, None
    for line in METRICS_PAGE.splitlines():
        first_cell = line.split("|")[1].strip() if line.startswith("|") else None
        if first_cell in ("Gauge", "Counter", "Histogram", None):
            kind = first_cell
        elif kind:
            documented |= dict.fromkeys(METRIC_NAME.findall(first_cell), kind.lower())
    main, experts = (Scrape(watched.server, path) for path in PATHS)
    assert documented == main.types | experts.types
