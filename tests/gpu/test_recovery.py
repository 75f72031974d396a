"""Ranks that die, freeze or hang on their cards, in the midst of replayed decoding."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.harness import SMALL, config_only, serve, start
from tests.serving.harness import Server, random_tokens, streamed_tokens, wait_until
from tests.serving.manual_cluster import start_coordinator

# As in tests/cuda_host/hangs.h.
HANG_CARD = signal.SIGUSR2
HANG_DRIVER = signal.SIGRTMIN
REQUEST = {"prompt": random_tokens(5), "max_tokens": 30, "temperature": 1, "seed": 3}
QUICK_TO_JUDGE = ("--stall-timeout-seconds", 3)


@pytest.fixture(autouse=True)
def _a_card_for_each_rank(monkeypatch):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_DEVICES", "3")


@pytest.fixture(scope="module")
def undisturbed(new_launcher, tiny_model):
    with new_launcher() as launcher:
        server = serve(launcher, tiny_model("qwen3-moe"), "--deterministic")
        return server.complete(**REQUEST)["token_ids"]


@contextlib.contextmanager
def harming_a_rank(server, fault, expected, has_the_request=False):
    """Yields the victim. The stream must then end as expected, and no other rank be lost."""
    stream = server.stream(**REQUEST)
    events = [next(stream) for _ in range(5)]
    ranks = sorted(server.ranks(), key=lambda rank: rank["running_requests"])
    victim = ranks.pop(-1 if has_the_request else 0)
    os.kill(victim["pid"], fault)
    with ThreadPoolExecutor(1) as reader:
        rest = reader.submit(list, stream)
        yield victim
        assert streamed_tokens(events + rest.result()) == expected
    pids = {rank["pid"] for rank in server.ranks()}
    assert victim["pid"] not in pids
    assert pids >= {rank["pid"] for rank in ranks}


def test_after_a_death_nccl_lets_go_of_its_graphs(conclave, tiny_model, undisturbed, monkeypatch):
    # So that a graph is in flight nearly all the time.
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_KERNEL_MS", "3")
    server = serve(conclave, tiny_model("qwen3-moe"), "--deterministic", ranks=2)
    with harming_a_rank(server, signal.SIGKILL, undisturbed):
        pass
    assert "NCCL keeps the last epoch's buffers" not in server.program.log()


def test_a_drain_loads_experts_between_replayed_steps(conclave, tiny_model, undisturbed):
    server = serve(conclave, tiny_model("qwen3-moe"), "--deterministic", ranks=3)
    with harming_a_rank(server, signal.SIGTERM, undisturbed):
        server.program.wait_for_log("has drained")
    assert "cannot load" not in server.program.log()
    assert server.complete(**REQUEST)["token_ids"] == undisturbed


def test_survivors_do_not_wait_for_a_frozen_peer_that_nobody_kills(
    conclave, tiny_model, undisturbed, monkeypatch
):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_BLOCKING_LAUNCHES", "1")
    flags = (*SMALL, "--deterministic")
    coordinator, port = start_coordinator(conclave, tiny_model("qwen3-moe"), *flags, ranks=3)
    for index in range(3):
        conclave.start("worker", "--coordinator", f"127.0.0.1:{port}", "--local-index", index)
    with harming_a_rank(Server(coordinator, patience=300), signal.SIGSTOP, undisturbed):
        pass


def expect_hang_to_be_named(server, victim, patience=60):
    named = "rank {rank} (host {host}, pid {pid}) failed: its GPU has hung".format(**victim)
    health = set()

    def is_named():
        health.add(server.request("/health")[0])
        return named in server.program.log()

    wait_until(is_named, patience)
    return health


@pytest.mark.parametrize(("fault", "has_the_request"), [(HANG_CARD, False), (HANG_DRIVER, True)])
def test_the_rank_whose_card_hangs_is_named_and_left_out(
    conclave, tiny_model, undisturbed, fault, has_the_request
):
    server = serve(conclave, tiny_model("qwen3-moe"), "--deterministic", *QUICK_TO_JUDGE, ranks=3)
    with harming_a_rank(server, fault, undisturbed, has_the_request) as victim:
        assert 503 in expect_hang_to_be_named(server, victim)
    assert server.request("/health")[0] == 200


def test_a_rank_with_no_peers_names_itself(conclave, tiny_model, undisturbed):
    flags = ("--deterministic", "--expert-parallel-size", 1, *QUICK_TO_JUDGE)
    server = serve(conclave, tiny_model("qwen3-moe"), *flags, ranks=2)
    with harming_a_rank(server, HANG_CARD, undisturbed, has_the_request=True) as victim:
        expect_hang_to_be_named(server, victim)


def test_a_card_that_hung_while_idle_is_found_in_the_next_recovery(
    conclave, tiny_model, undisturbed
):
    server = serve(conclave, tiny_model("qwen3-moe"), "--deterministic", *QUICK_TO_JUDGE, ranks=3)
    survivor, hung, killed = server.ranks()
    os.kill(hung["pid"], HANG_CARD)
    os.kill(killed["pid"], signal.SIGKILL)
    expect_hang_to_be_named(server, hung)
    assert server.complete(**REQUEST)["token_ids"] == undisturbed
    assert server.ranks()[0]["pid"] == survivor["pid"]


@pytest.mark.full
def test_at_the_defaults_that_takes_under_30_seconds(conclave, tiny_model, undisturbed):
    server = Server(start(conclave, tiny_model("qwen3-moe"), *SMALL, "--deterministic", ranks=2))
    with harming_a_rank(server, HANG_CARD, undisturbed) as victim:
        assert 503 in expect_hang_to_be_named(server, victim, patience=30)


def test_a_long_step_is_no_hang(conclave, tiny_model, tmp_path, monkeypatch):
    # Each of 40 dense layers has over 10 kernels, which the idle rank waits out in one exchange.
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_KERNEL_MS", "15")
    layers = {"num_hidden_layers": 41, "mlp_only_layers": list(range(40))}
    model = config_only(tiny_model("qwen3-moe"), tmp_path / "m", **layers)
    server = serve(
        conclave, model, "--load-format", "dummy", *QUICK_TO_JUDGE, "--enforce-eager", ranks=2
    )
    assert len(server.complete([5], max_tokens=1)["token_ids"]) == 1
    assert server.json("/cluster")["epoch"] == 1
