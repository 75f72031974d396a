"""Whether two NCCL ranks agree with one, a stream outlives either, and evicted pages return."""

import os
import signal
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from server import Server, serve

from gpu_checks import parity
from gpu_checks.bundle import CONCLAVE, MOE, ON_GPU, REHEARSAL
from gpu_checks.correctness import parity_of
from gpu_checks.runner import Check, Row, ok_if

TWO_RANKS = ("--data-parallel-size", 2)
PROMPT = (5, 6, 7)
SAMPLING = {"temperature": 1, "seed": 3}
# The second step of a size is captured, so the fault comes well into the replays.
TOKENS_BEFORE_FAULT = 10
TOKENS = 60 if REHEARSAL else 500


def check_two_ranks() -> Iterator[Row]:
    yield parity_of(MOE, *TWO_RANKS)


def check_determinism() -> Iterator[Row]:
    measure = partial(parity.measure, CONCLAVE, MOE, *ON_GPU, "--deterministic")
    alone = measure("--enforce-eager", "--max-num-seqs", 1)
    for name, flags in {"graphs": (), "exact counts": ("--max-padded-exchange-mib", 0)}.items():
        same = measure(*TWO_RANKS, *flags) == alone
        detail = "the same bits as one rank" if same else "differs from one rank"
        yield Row(f"two NCCL ranks, deterministic, {name}", ok_if(same), detail)


def harm_a_rank(server: Server, fault: signal.Signals, its_own: bool, expected: list[int]) -> Row:
    while any(rank["state"] != "ready" or rank["running_requests"] for rank in server.ranks()):
        time.sleep(0.05)
    tokens: list[int] = []
    times: list[float] = []
    for step in server.stream(PROMPT, max_tokens=TOKENS, **SAMPLING):
        tokens += step
        times.append(time.monotonic())
        if len(times) == TOKENS_BEFORE_FAULT:
            idle, busy = sorted(server.ranks(), key=lambda rank: rank["running_requests"])
            victim, survivor = (busy, idle) if its_own else (idle, busy)
            os.kill(victim["pid"], fault)

    pids = [rank.get("pid") for rank in server.ranks()]
    faults = {
        "the stream ended before the fault told": victim["pid"] in pids,
        "the other rank was lost too": survivor["pid"] not in pids,
        "the tokens differ": tokens != expected,
    }
    found = [text for text, happened in faults.items() if happened]
    pause = max(later - earlier for earlier, later in pairwise(times))
    return Row(
        f"{fault.name} to {'its own' if its_own else 'the other'} rank during a stream",
        ok_if(not found),
        "; ".join(found) or f"the same {len(tokens)} tokens, with a pause of {pause:.1f} s",
    )


def check_fault(fault: signal.Signals) -> Iterator[Row]:
    # With room on the card for a replacement, beside a process that has yet to go.
    flags = (*TWO_RANKS, "--deterministic", "--gpu-memory-utilization", 0.5, *parity.SERVER_FLAGS)
    with serve(CONCLAVE, MOE, *ON_GPU, *flags) as server:
        expected = server.complete(PROMPT, max_tokens=TOKENS, **SAMPLING)["token_ids"]
        for its_own in (False, True):
            yield harm_a_rank(server, fault, its_own, expected)


def check_tiers() -> Iterator[Row]:
    """The second prompt pushes the first off the card."""
    flags = ("--deterministic", "--kv-cache-tokens", 320, "--kv-offloading-size", 0.1)
    prompts = [[first, *range(10, 280)] for first in (5, 6, 5)]
    with serve(CONCLAVE, MOE, *ON_GPU, *flags) as server:
        cold, _, warm = (server.complete(each, max_tokens=4, logprobs=0) for each in prompts)
        fetched = server.metrics()["vllm:external_prefix_cache_hits_total"]
    same = warm["logprobs"] == cold["logprobs"]
    detail = f"{fetched:.0f} tokens fetched; {'the same' if same else 'other'} bits"
    yield Row("a prefix from host memory", ok_if(same and fetched > 0), detail)


CHECKS = [
    Check("two NCCL ranks", 90, check_two_ranks),
    Check("two NCCL ranks, deterministic", 150, check_determinism),
    Check("kill", 140, partial(check_fault, signal.SIGKILL)),
    Check("freeze", 160, partial(check_fault, signal.SIGSTOP)),
    Check("cache tiers", 30, check_tiers),
]
