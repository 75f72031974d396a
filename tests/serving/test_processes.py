"""Starting, stopping, and the deaths of workers and coordinators on one machine."""

import re
import signal
import socket

import psutil
import pytest

from bench.dummy_models import TINY_QWEN3
from bench.hollow_checkpoint import write_hollow
from tests.serving.harness import (
    COMPLETIONS,
    Server,
    has_ended,
    streamed_tokens,
    wait_until,
)
from tests.serving.manual_cluster import start_coordinator, start_worker, wait_for_states

# Long enough that it is still running when a test has read its first token and acted.
LONG = {"max_tokens": 1000, "temperature": 1, "seed": 3, "frequency_penalty": 0.1}


def wait_for_end_of(processes):
    wait_until(lambda: all(map(has_ended, processes)))


def workers_of(program):
    """Finds them by their command lines, so orphans count too."""
    flag = f"--supervisor-pid={program.process.pid}"
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if flag in (process.info["cmdline"] or [])]


def test_a_worker_that_fails_at_start_up_is_reported_with_its_reason(conclave, model):
    flags = ("--kv-cache-tokens", "1024M", "--dtype", "float32")
    program = conclave.start_serving(model, *flags, ranks=3)
    assert program.exit_status() == 1
    assert re.search(r"error: rank \d .* failed: .*lower --kv-cache-tokens", program.log())
    assert not workers_of(program)


def test_a_worker_that_is_killed_at_start_up_is_reported_by_rank(conclave, model):
    def kill_a_starting_worker():
        program = conclave.start_serving(model, ranks=5)
        # The server's first child, which lives for a moment, is not a worker.
        victim = wait_until(lambda: workers_of(program))[-1]
        victim.kill()
        # Now and then the server wins the race, and replaces the worker instead.
        outcome = program.wait_for_log("error: |serving ")[0]
        return outcome == "error: " and (program, victim)

    program, victim = wait_until(kill_a_starting_worker)
    assert program.exit_status() == 1
    assert re.search(rf"error: rank \d \(pid {victim.pid}\) was killed by signal 9", program.log())
    assert not workers_of(program)


@pytest.mark.parametrize("twice", [False, True], ids=["SIGINT", "a-second-SIGTERM"])
def test_a_signal_ends_the_streams_with_an_error_and_leaves_nothing(conclave, model, twice):
    server = conclave.serve(model, ranks=2)
    assert len(workers_of(server.program)) == 2
    events = server.stream("a", max_tokens=100_000)
    next(events)
    if twice:
        server.program.process.terminate()
        server.program.wait_for_log("draining")
    server.program.process.send_signal(signal.SIGTERM if twice else signal.SIGINT)
    *_, last = events
    assert "shutting down" in last["error"]["message"]
    assert server.program.exit_status() == 0
    assert not workers_of(server.program)


def test_the_workers_die_with_a_killed_server(conclave, model):
    program = conclave.serve(model, ranks=2).program
    workers = program.process.children()
    program.kill()
    assert len(workers) == 2
    wait_for_end_of(workers)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_named(conclave, model, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        program = conclave.start_serving(model, flag, port)
        assert program.exit_status() == 1
    assert f"error: {flag}: cannot listen on 127.0.0.1:{port}" in program.log()


@pytest.mark.parametrize(
    ("ranks", "busy", "stop"),
    [
        pytest.param(2, True, signal.SIGKILL, id="its-own-rank"),
        pytest.param(2, False, signal.SIGKILL, id="a-peer"),
        pytest.param(4, True, signal.SIGKILL, id="beside-another-group"),
        pytest.param(2, False, signal.SIGSTOP, id="a-frozen-peer", marks=pytest.mark.full),
    ],
)
def test_a_worker_lost_mid_stream_changes_no_token(conclave, model, ranks, busy, stop):
    server = conclave.serve(model, "--expert-parallel-size", 2, ranks=ranks)
    workers = {worker.pid: worker for worker in server.program.process.children()}
    events = server.stream("a", **LONG)
    first = next(events)
    # With every rank held still, the request cannot finish before the loss.
    for worker in workers.values():
        worker.suspend()
    listed = server.ranks()
    assert sum(rank["running_requests"] for rank in listed) == 1
    victim = workers.pop(next(rank["pid"] for rank in listed if rank["running_requests"] == busy))
    victim.send_signal(stop)
    for worker in workers.values():
        worker.resume()

    tokens = streamed_tokens([first, *events])
    assert tokens == conclave.serve(model).complete("a", **LONG)["token_ids"]
    wait_until(lambda: {rank["state"] for rank in server.ranks()} == {"ready"})
    assert {rank["pid"] for rank in server.ranks()} > workers.keys()
    wait_for_end_of([victim])
    server.wait_until_idle()


def test_ranks_lower_a_step_that_does_not_fit_and_take_the_smallest(conclave, check, tmp_path):
    """The step fits in the machine's memory, but not in half of it. Little of that is touched."""
    sizes = {"hidden_size": 8, "moe_intermediate_size": 16384, "max_position_embeddings": 1024}
    write_hollow(tmp_path, TINY_QWEN3 | sizes, [])
    half = check(tmp_path, "--load-format", "dummy", "--data-parallel-size", 2)["devices"][-1]
    tokens = int(1.5 * 512 * half["usable_bytes"] / half["activation_bytes"])
    flags = ("--load-format", "dummy", "--max-num-batched-tokens", tokens)
    server = conclave.serve(tmp_path, *flags, ranks=2)
    assert "--max-num-batched-tokens is lowered to 512" in server.program.log()
    assert len(server.complete([1], max_tokens=2)["token_ids"]) == 2

    program, port = start_coordinator(conclave, tmp_path, *flags)
    start_worker(conclave, port)
    program.wait_for_log("rank 0")
    start_worker(conclave, port, "--local-ranks", 2)
    # The request goes to the first rank, which has room for all of it in one step.
    unequal = Server(program)
    prompt = [1] * 600
    assert unequal.complete(prompt, max_tokens=2) == server.complete(prompt, max_tokens=2)
    assert unequal.json("/cluster")["epoch"] == 1


def test_a_restarted_coordinator_gets_its_workers_back_with_their_weights(conclave, model):
    # The cache limits the context, so a replacement is told a length that a new coordinator is not.
    flags = ("--kv-cache-tokens", 65_536)
    program, port = start_coordinator(conclave, model, *flags)
    founder, replaced = (start_worker(conclave, port) for _ in range(2))
    server = Server(program)
    replaced.kill()
    workers = [founder, start_worker(conclave, port)]
    wait_until(lambda: {rank["pid"] for rank in server.ranks()} == {w.process.pid for w in workers})
    wait_for_states(server, "ready", "ready")
    expected = server.complete("a")
    pids = [rank["pid"] for rank in server.ranks()]
    events = server.stream("a", max_tokens=60_000)
    next(events)
    read_before = [worker.bytes_read() for worker in workers]
    program.kill()

    server = Server(start_coordinator(conclave, model, *flags, port=port)[0])
    assert [rank["pid"] for rank in server.ranks()] == pids
    for worker, before in zip(workers, read_before, strict=True):
        assert worker.bytes_read() - before < server.ranks()[0]["expert_bytes"] / 4
    assert server.complete("a") == expected
    server.wait_until_idle()


def test_with_no_spare_a_lost_rank_fails_health_and_requests_by_name(conclave, model):
    flags = ("--recovery-timeout-seconds", 1, "--spare-ranks", 0)
    program, port = start_coordinator(conclave, model, *flags)
    victim, _ = (start_worker(conclave, port) for _ in range(2))
    server = Server(program)
    events = server.stream("a", max_tokens=100_000)
    next(events)
    victim.kill()

    *_, last = events
    name = f"pid {victim.process.pid}) was lost"
    assert name in last["error"]["message"]
    for status, text in (server.request("/health"), server.request(COMPLETIONS, {"prompt": "a"})):
        assert (status, name in text) == (503, True)
    assert conclave.run("status", "--server", server.grpc_address).returncode == 1


def test_a_worker_sent_to_the_clients_port_says_so(conclave, server):
    result = conclave.run("worker", "--coordinator", server.grpc_address)
    assert result.returncode == 1
    assert "--control-port" in result.stderr
