"""Drains, late workers and a coordinator that stood still, none of which is a fault."""

import contextlib
import itertools
import os
import shutil
import time

import psutil
import pytest

from bench.dummy_models import TINY_QWEN3
from bench.hollow_checkpoint import write_hollow
from tests.serving.harness import Server, has_ended, streamed_tokens, wait_until
from tests.serving.manual_cluster import (
    LONG,
    Cluster,
    start_coordinator,
    start_worker,
    wait_for_states,
)

HUNG_UP = "not in the cluster, and trying to join it"


@contextlib.contextmanager
def stopped(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.mark.parametrize("busy", [False, True], ids=["an-idle-rank", "the-streams-rank"])
def test_a_stream_advances_while_a_draining_ranks_experts_are_loaded(conclave, tmp_path, busy):
    # 384 MiB of experts, of which a step reads next to nothing.
    sizes = {"num_experts": 512, "num_experts_per_tok": 1, "moe_intermediate_size": 2048}
    write_hollow(tmp_path, TINY_QWEN3 | sizes | {"max_position_embeddings": 1 << 16}, [])
    cluster = Cluster(conclave, tmp_path, "--load-format", "dummy", "--kv-cache-tokens", 1 << 16)
    server, request = cluster.server, {"prompt": [1], "temperature": 1, "seed": 1}
    stream = server.stream(**request, max_tokens=60_000)
    events = [next(stream)]
    victim = cluster.worker(busy)
    victim.process.terminate()
    cluster.coordinator.wait_for_log("is draining")

    counts = set()
    while True:
        count = server.metric("generation_tokens_total")
        if (now := server.json("/cluster"))["epoch"] > 1:
            break
        assert now["serving"]
        counts.add(count)
    assert len(counts) > 2
    assert victim.exit_status() == 0
    events += itertools.islice(stream, int(count) + 50)
    stream.close()
    tokens = streamed_tokens(events)
    assert tokens == server.complete(**request, max_tokens=len(tokens))["token_ids"]


def test_an_idle_group_loads_first_and_a_death_meanwhile_wastes_none_of_it(conclave, model):
    cluster = Cluster(conclave, model, "--heartbeat-timeout-seconds", 60)
    expected = cluster.server.complete("a")
    leaving, slow, quick = cluster.workers.values()
    all_experts = sum(rank["expert_bytes"] for rank in cluster.server.ranks())
    before = quick.bytes_read()
    slow.process.suspend()
    leaving.process.terminate()
    wait_until(lambda: quick.bytes_read() - before > all_experts / 10)
    assert cluster.server.json("/cluster")["epoch"] == 1
    slow.kill()
    assert leaving.exit_status() == 0
    wait_for_states(cluster.server, "absent", "absent", "ready")
    assert quick.bytes_read() - before < 0.8 * all_experts
    assert cluster.server.complete("a") == expected


def test_the_deadline_ends_a_drain_whose_experts_are_not_loaded(conclave, model):
    flags = ("--heartbeat-timeout-seconds", 60, "--drain-timeout-seconds", 1)
    cluster = Cluster(conclave, model, *flags, ranks=2)
    expected = cluster.server.complete("a")
    leaving, slow = cluster.workers.values()
    with stopped(slow.process):
        leaving.process.terminate()
        cluster.coordinator.wait_for_log("has drained")
    assert cluster.server.complete("a") == expected


def test_a_group_that_cannot_load_them_finishes_its_streams_undisturbed(conclave, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    cluster = Cluster(conclave, model, ranks=2, worker_flags=("--model", copy))
    expected = cluster.server.complete("a", max_tokens=300)["token_ids"]
    for shard in copy.glob("*.safetensors"):
        os.truncate(shard, 0)
    stream = cluster.server.stream("a", max_tokens=300)
    first = next(stream)
    with cluster.held_still():
        victim = cluster.worker(busy=False)
        victim.process.terminate()
    assert streamed_tokens([first, *stream]) == expected
    assert victim.exit_status() == 0
    assert "cannot load a draining rank's experts" in cluster.coordinator.log()
    assert cluster.server.json("/cluster")["epoch"] == 1


def test_a_ready_group_serves_before_the_other_has_its_workers(conclave, model):
    program, port = start_coordinator(conclave, model, "--expert-parallel-size", 2, ranks=4)
    for _ in range(2):
        start_worker(conclave, port)
    server = Server(program)
    assert "starting with 1 of 2 groups" in program.log()
    assert server.request("/health")[0] == 200
    expected = server.complete("b")
    for _ in range(2):
        start_worker(conclave, port)
    wait_for_states(server, *["ready"] * 4)
    assert server.complete("b") == expected


@pytest.mark.parametrize("with_workers", [False, True], ids=["alone", "with-its-workers"])
def test_a_stop_that_outlasts_every_deadline_begins_no_epoch(conclave, model, with_workers):
    flags = ("--heartbeat-timeout-seconds", 2, "--stall-timeout-seconds", 1)
    server = conclave.serve(model, *flags, ranks=2)
    process = server.program.process
    stream = server.stream("a", max_tokens=300)
    first = next(stream)
    with stopped(*(process.children() if with_workers else []), process):
        time.sleep(3.5)
    assert streamed_tokens([first, *stream]) == server.complete("a", max_tokens=300)["token_ids"]
    assert server.json("/cluster")["epoch"] == 1


@pytest.mark.full
@pytest.mark.parametrize("command", ["serve", "coordinator"])
def test_workers_that_hung_up_on_a_stopped_coordinator_return_to_their_ranks(
    conclave, model, command
):
    if command == "serve":
        server = conclave.serve(model, ranks=3)
        workers = server.program
    else:
        program, port = start_coordinator(conclave, model, ranks=3)
        workers = start_worker(conclave, port, "--local-ranks", 3)
        server = Server(program)
        # It would replace the rank that is stopped below.
        workers.process.suspend()

    expected = server.complete("a", **LONG)["token_ids"]
    ranks, read_before = server.ranks(), server.bytes_read_by_rank()
    stream = server.stream("a", **LONG)
    first = next(stream)
    # One rank stands still too, so that the stream cannot finish meanwhile.
    idle = next(rank["pid"] for rank in server.ranks() if not rank["running_requests"])
    with stopped(psutil.Process(idle), server.program.process):
        wait_until(lambda: workers.log().count(HUNG_UP) == 2)

    assert streamed_tokens([first, *stream]) == expected
    assert "resumes on rank" in server.program.log()
    wait_for_states(server, "ready", "ready", "ready")
    assert [rank["pid"] for rank in server.ranks()] == [rank["pid"] for rank in ranks]
    for rank, before, after in zip(ranks, read_before, server.bytes_read_by_rank(), strict=True):
        assert after - before < rank["expert_bytes"] / 4


@pytest.mark.full
def test_a_worker_that_hung_up_and_never_returns_is_replaced(conclave, model):
    server = conclave.serve(model, ranks=2)
    frozen, other = (psutil.Process(rank["pid"]) for rank in server.ranks())
    with stopped(server.program.process):
        wait_until(lambda: server.program.log().count(HUNG_UP) == 2)
        frozen.suspend()
    wait_until(lambda: has_ended(frozen))
    wait_for_states(server, "ready", "ready")
    assert server.ranks()[1]["pid"] == other.pid
