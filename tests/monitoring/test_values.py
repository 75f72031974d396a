"""Conclave's own metrics, against what the tests can work out for themselves."""

import contextlib
import math
import signal
import time
from collections import Counter

import pytest

from tests.monitoring.exposition import Scrape
from tests.monitoring.prometheus import running_prometheus, scrape_jobs
from tests.serving.harness import Server, in_parallel, random_tokens, streamed_tokens, wait_until
from tests.serving.manual_cluster import start_coordinator, start_worker

# Of the `model` fixture.
LAYERS, EXPERTS_PER_TOKEN = 2, 3
ROWS_PER_TOKEN = LAYERS * EXPERTS_PER_TOKEN
ROWS = "conclave_expert_tokens_total"
LAYER_ROWS = "conclave_layer_expert_tokens_total"
STEPS = "conclave_step_seconds_count"
LOSSES = "conclave_rank_losses_total"
ABANDONED = "conclave_abandoned_requests_total"
WAITING = "vllm:num_requests_waiting_by_reason"
NO_LOSSES = dict.fromkeys(["disconnected", "silent", "failed", "unreachable", "drained"], 0)
ENDLESS = 100_000


def scrape_when(server, condition):
    """Ranks report on their own time, so a scrape may lag behind a reply."""

    def attempt():
        scrape = Scrape(server)
        return scrape if condition(scrape) else None

    return wait_until(attempt)


def rows_in(scrape):
    return sum(sample.value for sample in scrape.samples if sample.name == ROWS)


def reference_routing(model, tokens):
    """Counts the rows that transformers gives each (layer, expert)."""
    import torch
    from transformers import AutoModelForCausalLM

    # The default implementation cannot take the model's odd widths.
    reference = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        logits = reference.model(torch.tensor([tokens]), output_router_logits=True).router_logits
    return Counter(
        (layer, expert)
        for layer, scores in enumerate(logits)
        for expert in scores.topk(EXPERTS_PER_TOKEN).indices.flatten().tolist()
    )


def test_one_request_is_counted_by_the_idle_ranks_too(conclave, model):
    server = conclave.serve(model, "--dtype", "float32", ranks=3)
    prompt, steps = random_tokens(30), 12
    began = time.monotonic()
    # The last token is never fed back.
    tokens = prompt + server.complete(prompt, max_tokens=steps)["token_ids"][:-1]
    scrape = scrape_when(server, lambda now: min(now.by("rank", STEPS).values()) >= steps)
    elapsed = time.monotonic() - began
    assert rows_in(scrape) == len(tokens) * ROWS_PER_TOKEN

    routed = reference_routing(model, tokens)
    by_layer = Scrape(server, "/metrics/experts")
    for layer in range(LAYERS):
        expected = {expert: rows for (at, expert), rows in routed.items() if at == layer}
        assert by_layer.by("expert", LAYER_ROWS, layer=layer) == expected
    for rank in server.ranks():
        held = Counter()
        for layer, experts in enumerate(rank["experts"]):
            held += {expert: routed[layer, expert] for expert in experts}
        assert scrape.by("expert", ROWS, rank=rank["rank"]) == held

    assert scrape.by("rank", STEPS) == dict.fromkeys(range(3), steps)
    stepping = scrape.by("rank", "conclave_step_seconds_sum")
    waiting = scrape.by("rank", "conclave_exchange_seconds_total")
    assert all(0 < waiting[rank] < stepping[rank] < elapsed for rank in range(3))


def test_imbalance_is_a_ranks_rows_over_its_groups_mean(conclave, model):
    server = conclave.serve(model, ranks=3)
    ratio = "conclave_expert_imbalance_ratio"
    assert Scrape(server).by("rank", ratio) == {0: 1, 1: 1, 2: 1}
    began = time.monotonic()
    server.complete(random_tokens(200), max_tokens=1)
    scrape = scrape_when(server, lambda now: rows_in(now) == 200 * ROWS_PER_TOKEN)
    # Rows fade by 1/e in 10 seconds, and the ranks report theirs at different moments.
    fading = math.expm1((time.monotonic() - began) / 10)
    mean = 200 * ROWS_PER_TOKEN / 3
    expected = {rank: rows / mean for rank, rows in scrape.by("rank", ROWS).items()}
    assert max(expected.values()) > 1.05
    assert scrape.by("rank", ratio) == pytest.approx(expected, rel=fading)


def test_rows_add_up_over_groups_and_chunks(conclave, model):
    flags = ("--expert-parallel-size", 2, "--max-num-batched-tokens", 16)
    server = conclave.serve(model, *flags, ranks=4)
    prompts = [random_tokens(20 + 7 * index, seed=index) for index in range(12)]
    in_parallel(lambda prompt: server.complete(prompt, max_tokens=9), prompts)
    rows = sum(len(prompt) + 8 for prompt in prompts) * ROWS_PER_TOKEN
    scrape = scrape_when(server, lambda now: rows_in(now) >= rows)
    assert rows_in(scrape) == rows
    by_layer = Scrape(server, "/metrics/experts")
    assert by_layer.by("layer", LAYER_ROWS) == dict.fromkeys(range(LAYERS), rows / LAYERS)
    assert by_layer.by("expert", LAYER_ROWS) == scrape.by("expert", ROWS)
    assert scrape.by("group", "conclave_group_ready") == {0: 1, 1: 1}
    assert scrape.by("rank", "conclave_rank_ready", group=1) == {2: 1, 3: 1}


def test_a_dense_model_has_no_expert_rows(conclave, tiny_model):
    server = conclave.serve(tiny_model("qwen3"), ranks=2)
    server.complete([5], max_tokens=3)
    scrape = scrape_when(server, lambda now: sum(now.by("rank", STEPS).values()) == 3)
    assert rows_in(scrape) == 0
    assert Scrape(server, "/metrics/experts").samples == []
    assert scrape.by("rank", "conclave_expert_imbalance_ratio") == {0: 1, 1: 1}


def test_choices_are_counted_by_prompt_and_prompt_tokens_by_source(conclave, model):
    server = conclave.serve(model)
    prompts = [random_tokens(40, seed) for seed in (1, 2)]
    body = {"prompt": prompts, "n": 3, "max_tokens": 30, "seed": 1, "return_token_ids": True}
    reply = server.json("/v1/completions", body | {"stop_token_ids": list(range(0, 200, 4))})
    lengths = [len(choice["token_ids"]) for choice in reply["choices"]]
    assert len(set(lengths)) > 1
    scrape = Scrape(server)
    longest, n = "vllm:request_max_num_generation_tokens", "vllm:request_params_n"
    assert scrape.value(f"{longest}_sum") == max(lengths[:3]) + max(lengths[3:])
    assert scrape.value(f"{longest}_count") == scrape.value(f"{n}_count") == 2
    assert scrape.value(f"{n}_sum") == 6

    source = "vllm:prompt_tokens_by_source_total"
    server.complete(prompts[0], max_tokens=1)
    before, after = scrape.by("source", source), Scrape(server).by("source", source)
    added = {name: after[name] - before[name] for name in after}
    assert added == {"local_cache_hit": 32, "local_compute": 8, "external_kv_transfer": 0}


class Cluster:
    """A coordinator and separate workers, which nothing replaces unless a test does."""

    def __init__(self, launcher, model, ranks, *flags):
        self._launcher = launcher
        program, self._port = start_coordinator(launcher, model, *flags, ranks=ranks)
        self._workers = {}
        for _ in range(ranks):
            self.add_worker()
        self.server = Server(program)

    def add_worker(self):
        process = start_worker(self._launcher, self._port).process
        self._workers[process.pid] = process

    def signal(self, rank, number):
        self._workers[self.server.ranks()[rank]["pid"]].send_signal(number)


@contextlib.contextmanager
def open_streams(server, count):
    with contextlib.ExitStack() as stack:
        streams = [
            server.stream(random_tokens(5, seed), max_tokens=ENDLESS) for seed in range(count)
        ]
        for stream in streams:
            assert streamed_tokens([next(stack.enter_context(contextlib.closing(stream)))])
        yield streams


def test_the_load_by_rank_adds_up_to_the_servers(conclave, model):
    server = conclave.serve(model, "--max-num-seqs", 1, ranks=2)
    waiter = {"prompt": [5], "max_tokens": 1}
    with open_streams(server, 2), server.send("/v1/completions", waiter):
        waiting = "conclave_rank_waiting_requests"
        scrape = scrape_when(server, lambda now: sum(now.by("rank", waiting).values()) == 1)
        assert scrape.value("vllm:num_requests_waiting") == 1
        assert scrape.by("reason", WAITING) == {"capacity": 1, "deferred": 0}
        assert scrape.by("rank", "conclave_rank_running_requests") == {0: 1, 1: 1}
        usage = scrape.by("rank", "conclave_rank_kv_cache_usage_ratio")
        assert min(usage.values()) > 0
        assert sum(usage.values()) / 2 == pytest.approx(scrape.value("vllm:kv_cache_usage_perc"))


def recovered(scrape):
    return scrape.value("conclave_pause_seconds_count") > 0 and scrape.value("conclave_serving")


def test_a_kill_and_a_rejoin_are_counted(conclave, model):
    cluster = Cluster(conclave, model, 3)
    server = cluster.server
    expert_bytes = {rank["rank"]: rank["expert_bytes"] for rank in server.ranks()}
    with open_streams(server, 6):
        before = scrape_when(
            server, lambda now: rows_in(now) and now.value("vllm:num_requests_running") == 6
        )
        # increase() misses the first event of a counter that does not start at 0.
        assert before.by("reason", LOSSES) == NO_LOSSES
        assert before.by("reason", ABANDONED) == {"timeout": 0, "suspect": 0}
        for name in ("recoveries_total", "resumed_requests_total", "pause_seconds_count"):
            assert before.value(f"conclave_{name}") == 0
        assert before.value("conclave_epochs_total") == 1
        # The model is so small that one rank has room for every expert.
        assert before.value("conclave_spare_ranks") == 2
        assert before.by("rank", "conclave_rank_expert_bytes") == expert_bytes
        orphans = before.value("conclave_rank_running_requests", rank=1)
        assert orphans > 0

        began = time.monotonic()
        cluster.signal(1, signal.SIGKILL)
        scrape_when(server, recovered)
        elapsed = time.monotonic() - began
        after = scrape_when(server, lambda now: now.value("vllm:num_requests_running") == 6)
        assert after.by("reason", LOSSES) == {**NO_LOSSES, "disconnected": 1}
        assert after.by("rank", "conclave_rank_ready") == {0: 1, 1: 0, 2: 1}
        assert after.value("conclave_rank_running_requests", rank=1) == 0
        assert after.value("conclave_resumed_requests_total") == orphans
        assert after.value("conclave_epochs_total") == 2
        assert after.value("conclave_recoveries_total") == 1
        assert after.value("conclave_pause_seconds_count") == 1
        assert 0 < after.value("conclave_pause_seconds_sum") < elapsed
        assert after.value("conclave_spare_ranks") == 1
        held = after.by("rank", "conclave_rank_expert_bytes")
        assert (held[1], sum(held.values())) == (0, sum(expert_bytes.values()))

        cluster.add_worker()
        whole = scrape_when(server, lambda now: all(now.by("rank", "conclave_rank_ready").values()))
        assert whole.value("conclave_epochs_total") == 3
        assert whole.value("conclave_pause_seconds_count") == 2
        assert whole.value("conclave_recoveries_total") == 1
        assert whole.value("conclave_spare_ranks") == 2
        assert whole.value("conclave_resumed_requests_total") == orphans
        assert whole.by("reason", ABANDONED) == {"timeout": 0, "suspect": 0}
        for rank, rows in before.by("rank", ROWS).items():
            assert whole.by("rank", ROWS)[rank] >= rows


@pytest.mark.parametrize(
    ("number", "reason", "recoveries"),
    [
        pytest.param(signal.SIGSTOP, "silent", 1, id="frozen", marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, "drained", 0, id="drained"),
    ],
)
def test_a_loss_is_counted_once_under_its_reason(conclave, model, number, reason, recoveries):
    cluster = Cluster(conclave, model, 2)
    cluster.signal(0, number)
    scrape = scrape_when(
        cluster.server, lambda now: recovered(now) and any(now.by("reason", LOSSES).values())
    )
    assert scrape.by("reason", LOSSES) == {**NO_LOSSES, reason: 1}
    assert scrape.value("conclave_recoveries_total") == recoveries
    assert scrape.value("conclave_resumed_requests_total") == 0


@pytest.mark.full
def test_an_outage_is_counted_and_raises_each_alert_in_turn(
    conclave, model, prometheus_binary, tmp_path
):
    cluster = Cluster(conclave, model, 2, "--recovery-timeout-seconds", 1)
    server = cluster.server
    jobs = scrape_jobs(server, "chat", {})
    with running_prometheus(prometheus_binary, tmp_path, jobs) as prometheus:

        def wait_for_alerts(*names):
            expected = {f"Conclave{name}" for name in names}

            def active():
                # A busy machine may make any server look slow.
                found = {labels["alertname"] for labels in prometheus.active_alerts()}
                return {name for name in found if "Slow" not in name}

            wait_until(lambda: active() == expected)

        cluster.signal(0, signal.SIGKILL)
        wait_for_alerts("RankLost", "NoSpareRank")

        with open_streams(server, 2) as streams:
            cluster.signal(1, signal.SIGKILL)
            assert all("error" in list(stream)[-1] for stream in streams)
        scrape = Scrape(server)
        assert scrape.by("reason", ABANDONED) == {"timeout": 2, "suspect": 0}
        assert scrape.value("vllm:request_success_total", finished_reason="error") == 2
        assert scrape.value("conclave_serving") == scrape.value("conclave_group_ready") == 0
        wait_for_alerts("NotServing", "RequestsAbandoned", "Errors")

        server.program.kill()
        wait_for_alerts("TargetGone", "RequestsAbandoned")
