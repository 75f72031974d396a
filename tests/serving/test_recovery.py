"""Ranks that are lost, with nothing to replace them."""

import contextlib
import ctypes
import json
import os
import shutil
import signal

import psutil
import pytest

from bench.dummy_models import TINY_QWEN3
from bench.hollow_checkpoint import write_hollow
from tests import prediction_blocks
from tests.serving.harness import (
    COMPLETIONS,
    SAMPLE_BYTES,
    Server,
    random_tokens,
    streamed_tokens,
    wait_until,
)
from tests.serving.manual_cluster import (
    LONG,
    Cluster,
    start_coordinator,
    wait_for_states,
)

EXPERT_BYTES = 3 * 90 * 37 * 2
IMPATIENT = ("--heartbeat-timeout-seconds", 2, "--stall-timeout-seconds", 1)


@pytest.fixture(scope="module")
def expected(new_launcher, model):
    with new_launcher() as launcher:
        return launcher.serve(model).complete("a", **LONG)["token_ids"]


def test_survivors_read_only_the_orphans_and_keep_their_caches(conclave, model):
    cluster = Cluster(conclave, model)
    server, prompt = cluster.server, random_tokens(100)
    events = server.stream(prompt, max_tokens=100_000)
    next(events)
    victim = cluster.worker(busy=False)
    events.close()
    server.wait_until_idle()
    before = {rank["pid"]: rank for rank in server.ranks()}
    read_before = {pid: worker.bytes_read() for pid, worker in cluster.workers.items()}
    victim.kill()

    wait_for_states(server, "absent", "ready", "ready")
    survivors = [rank for rank in server.ranks() if rank["pid"]]
    for rank in survivors:
        pid = rank["pid"]
        layers = list(zip(before[pid]["experts"], rank["experts"], strict=True))
        assert all(set(held) <= set(now) for held, now in layers)
        adopted = sum(len(now) - len(held) for held, now in layers)
        read = cluster.workers[pid].bytes_read() - read_before[pid]
        assert read == pytest.approx(adopted * (EXPERT_BYTES + 3 * SAMPLE_BYTES), rel=0.05)
    for first, second in zip(*(rank["experts"] for rank in survivors), strict=True):
        assert sorted(first + second) == list(range(len(first + second)))
        assert abs(len(first) - len(second)) <= 1
    usage = server.complete(prompt, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 96


def test_streams_finish_as_ranks_die_one_by_one_and_return(conclave, model, expected):
    cluster = Cluster(conclave, model)
    for busy in (True, False):
        assert cluster.interrupt(signal.SIGKILL, busy)[1] == expected
    wait_for_states(cluster.server, "absent", "absent", "ready")
    assert cluster.server.json("/cluster")["groups"] == [
        {"group": 0, "ready": True, "spare_ranks": 0}
    ]
    events = cluster.server.stream("a", **LONG)
    cluster.add_worker()
    first = next(events)
    cluster.add_worker()
    assert streamed_tokens([first, *events]) == expected
    wait_for_states(cluster.server, "ready", "ready", "ready")


def test_a_frozen_worker_is_named_and_told_why_when_it_thaws(conclave, model, expected):
    cluster = Cluster(conclave, model, *IMPATIENT, ranks=2)
    frozen = cluster.worker(busy=False)
    frozen.process.suspend()
    assert cluster.server.complete("a", **LONG)["token_ids"] == expected
    cluster.coordinator.wait_for_log(rf"pid {frozen.process.pid}\) was lost: it sent no heartbeat")
    frozen.process.resume()
    frozen.wait_for_log("from epoch 1, in which it lost its rank")
    wait_for_states(cluster.server, "ready", "ready")


@contextlib.contextmanager
def main_thread_stopped(pid):
    seize, interrupt = 0x4206, 0x4207
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(seize, pid, None, None) != 0:
        pytest.skip("ptrace is not permitted")
    assert ptrace(interrupt, pid, None, None) == 0
    os.waitpid(pid, 0)
    yield


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_worker_that_hangs_but_still_talks_is_found(conclave, model, expected, ranks):
    cluster = Cluster(conclave, model, *IMPATIENT, ranks=ranks)
    hung = cluster.worker(busy=False)
    with main_thread_stopped(hung.process.pid):
        if ranks == 1:
            wait_until(lambda: cluster.server.request("/health")[0] == 503)
        else:
            assert cluster.server.complete("a", **LONG)["token_ids"] == expected
    cluster.coordinator.wait_for_log(rf"pid {hung.process.pid}\) failed: it stopped making steps")
    assert hung.exit_status() == -signal.SIGKILL
    assert cluster.coordinator.log().count("stopped making steps") == 1


def test_a_long_step_is_no_hang_on_its_rank_or_on_one_that_waits(conclave, tmp_path):
    config = {**TINY_QWEN3, "max_position_embeddings": 1 << 17}
    write_hollow(tmp_path, config, [])
    flags = ("--load-format", "dummy", "--max-num-batched-tokens", "131072", *IMPATIENT)
    server = conclave.serve(tmp_path, *flags, "--no-enable-prefix-caching", ranks=2)
    # The prompt grows until one step has outlasted both timeouts.
    length, prefill = 8000, 0
    while prefill < 2.5:
        before = server.metric("request_prefill_time_seconds_sum")
        server.complete([1] * length, max_tokens=1)
        prefill = server.metric("request_prefill_time_seconds_sum") - before
        length = length * 3 // 2
    assert server.json("/cluster")["epoch"] == 1


def test_a_survivor_that_cannot_read_the_orphans_stays_for_a_replacement(
    conclave, model, expected, tmp_path
):
    copy = shutil.copytree(model, tmp_path / "copy")
    cluster = Cluster(conclave, model, ranks=2, worker_flags=("--model", copy))
    for shard in copy.glob("*.safetensors"):
        os.truncate(shard, 0)
    cluster.worker(busy=False).kill()
    cluster.coordinator.wait_for_log("cannot load a lost rank's experts")
    assert cluster.server.request("/health")[0] == 503
    cluster.add_worker()
    assert cluster.server.complete("a", **LONG)["token_ids"] == expected


def test_a_v4_prefill_resumes_from_its_middle_with_drafts_on(conclave, tmp_path):
    folder = prediction_blocks.build("deepseek-v4", tmp_path)
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    flags = ("--speculative-config", drafts, "--max-num-batched-tokens", 4)
    request = {"prompt": random_tokens(900), "max_tokens": 40, "temperature": 8, "seed": 1}
    undisturbed = conclave.serve(folder).complete(**request, logprobs=0)
    cluster = Cluster(conclave, folder, *flags, "--no-enable-prefix-caching")
    server = cluster.server
    for busy in (False, True):
        body = {**request, "logprobs": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
        steps, generated = map(
            server.metric, ("iteration_tokens_total_count", "generation_tokens_total")
        )
        with server.send(COMPLETIONS, body) as connection:
            wait_until(lambda steps=steps: server.metric("iteration_tokens_total_count") > steps)
            with cluster.held_still():
                assert server.metric("generation_tokens_total") == generated
                cluster.worker(busy).process.kill()
            reply = json.load(connection.getresponse())
        assert reply["choices"][0]["logprobs"] == undisturbed["logprobs"]


def test_a_request_that_keeps_killing_workers_is_given_up(conclave, model):
    server = conclave.serve(model, "--max-num-batched-tokens", 16, ranks=2)
    killed = set()

    def kill_its_rank():
        # It gets far only in its first attempt.
        if not killed and server.metric("iteration_tokens_total_sum") < 10_000:
            return False
        for rank in server.ranks():
            if rank["running_requests"] and rank["pid"] not in killed:
                killed.add(rank["pid"])
                psutil.Process(rank["pid"]).kill()
        return "is given up" in server.program.log()

    with server.send(COMPLETIONS, {"prompt": random_tokens(100_000)}) as connection:
        wait_until(kill_its_rank)
        response = connection.getresponse()
        assert (response.status, b"ranks kept dying" in response.read()) == (500, True)
    assert 3 <= len(killed) <= 5
    assert len(server.complete("a")["token_ids"]) == 16


@pytest.mark.parametrize("spare_ranks", [1, 0], ids=["handing-over", "finishing"])
def test_a_draining_worker_breaks_no_stream(conclave, model, expected, spare_ranks):
    cluster = Cluster(conclave, model, "--spare-ranks", spare_ranks, ranks=2)
    victim, tokens = cluster.interrupt(signal.SIGTERM, busy=True)
    assert tokens == expected
    assert victim.exit_status() == 0
    log = cluster.coordinator.log()
    assert ("has drained" in log, "was lost" in log) == (True, False)
    assert log.count("resumes on rank") == spare_ranks
    assert cluster.server.request("/health")[0] == (200 if spare_ranks else 503)


def test_a_drain_ends_at_its_deadline(conclave, model):
    cluster = Cluster(conclave, model, "--drain-timeout-seconds", 1, ranks=1)
    events = cluster.server.stream("a", max_tokens=100_000)
    next(events)
    worker = cluster.worker(busy=True)
    worker.process.terminate()
    assert worker.exit_status() == 0
    cluster.coordinator.process.terminate()
    *_, last = events
    assert "shutting down" in last["error"]["message"]
    assert cluster.coordinator.exit_status() == 0


def test_a_draining_coordinator_finishes_what_is_open_and_refuses_the_rest(
    conclave, model, expected
):
    cluster = Cluster(conclave, model, ranks=2)
    server = cluster.server
    body = {"prompt": "a", **LONG, "ignore_eos": True, "return_token_ids": True, "logprobs": 20}
    with server.send(COMPLETIONS, body) as connection:
        wait_until(lambda: server.metric("num_requests_running"))
        with cluster.held_still():
            cluster.coordinator.process.terminate()
            cluster.coordinator.wait_for_log("draining")
            assert [server.request(path)[0] for path in ("/live", "/health")] == [200, 503]
            assert server.request(COMPLETIONS, {"prompt": "a"})[0] == 503
        assert json.load(connection.getresponse())["choices"][0]["token_ids"] == expected
    assert cluster.coordinator.exit_status() == 0


def test_a_restarted_coordinator_serves_with_the_workers_that_return(conclave, model, expected):
    cluster = Cluster(conclave, model, ranks=2)
    lost = cluster.worker(busy=False)
    cluster.coordinator.kill()
    lost.kill()
    flags = ("--heartbeat-timeout-seconds", 1)
    server = Server(start_coordinator(conclave, model, *flags, port=cluster.port)[0])
    assert server.complete("a", **LONG)["token_ids"] == expected
