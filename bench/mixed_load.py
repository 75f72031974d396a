"""Mixes short chats, long prompts and one large call on 4 ranks, fairly and then oldest first.

One more stream decodes throughout, and its tokens mark the group's steps. The exit status is 1 if
a target was missed.
"""

import argparse
import itertools
import random
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dummy_models import TINY_QWEN3, wordy_model
from server import DEFAULT_BINARY, Prompt, Server, held_log, serve

RANKS = 4
CONTEXT = 32768
LONG_PROMPTS, LONG_TOKENS = 4, 30_000
CHOICES, CHOICES_EACH, CHOICE_PROMPT, CHOICE_OUTPUT = 2048, 128, 32, 64
CHATS, CHATS_A_STEP, CHAT_PROMPT, CHAT_OUTPUT = 200, 2, 100, 16
MOST_STEPS = 5
LEAST_THROUGHPUT = 0.9
TOKENS = (
    LONG_PROMPTS * (LONG_TOKENS + 1)
    + CHOICES // CHOICES_EACH * CHOICE_PROMPT
    + CHOICES * CHOICE_OUTPUT
    + CHATS * (CHAT_PROMPT + CHAT_OUTPUT)
)


@dataclass
class Result:
    first_tokens: list[float]
    full_step: float  # the mean, until the first long prompt was done
    long_prompts: float  # until the last was done
    seconds: float

    def first_token(self, percentile: int) -> float:
        return statistics.quantiles(self.first_tokens, n=100, method="inclusive")[percentile - 1]


def noise(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(TINY_QWEN3["vocab_size"]), k=count)


@contextmanager
def step_clock(server: Server, pool: ThreadPoolExecutor) -> Iterator[list[float]]:
    """A list that grows by the time of each step."""
    times: list[float] = []
    stop = threading.Event()

    def follow() -> None:
        for _ in server.stream([1], max_tokens=CONTEXT - 1):
            times.append(time.perf_counter())
            if stop.is_set():
                return

    stream = pool.submit(follow)
    try:
        yield times
    finally:
        stop.set()
    stream.result()


def run(server: Server) -> Result:
    def finish(prompt: Prompt, **fields: int) -> float:
        server.complete(prompt, **fields)
        return time.perf_counter()

    def chat(index: int) -> float:
        return server.chat_first_token_seconds(
            "a" * CHAT_PROMPT, max_tokens=CHAT_OUTPUT, ignore_eos=True, cache_salt=str(index)
        )

    batch = [noise(CHOICE_PROMPT, 100 + seed) for seed in range(CHOICES // CHOICES_EACH)]
    long_prompts = [noise(LONG_TOKENS, seed) for seed in range(LONG_PROMPTS)]
    with ThreadPoolExecutor(CHATS + LONG_PROMPTS + 2) as pool, step_clock(server, pool) as clock:
        start = time.perf_counter()
        longs = [pool.submit(finish, prompt, max_tokens=1) for prompt in long_prompts]
        # They begin before the call can take their slots, so that every step is a full one.
        while sum(rank["running_requests"] for rank in server.ranks()) <= LONG_PROMPTS:
            time.sleep(0.01)
        call = pool.submit(finish, batch, n=CHOICES_EACH, max_tokens=CHOICE_OUTPUT)
        first_step = len(clock)
        chats: list[Future[float]] = []
        while len(chats) < CHATS:
            if len(chats) < CHATS_A_STEP * (len(clock) - first_step):
                chats.append(pool.submit(chat, len(chats)))
            time.sleep(0.005)
        wait([*longs, call, *chats])
        seconds = time.perf_counter() - start
    steps = clock[first_step:]
    ends = [future.result() for future in longs]
    call.result()
    full = [after - before for before, after in itertools.pairwise(steps) if after < min(ends)]
    return Result(
        first_tokens=[future.result() for future in chats],
        full_step=statistics.mean(full),
        long_prompts=max(ends) - start,
        seconds=seconds,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    args = parser.parse_args()

    config = {**TINY_QWEN3, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    flags = ["--load-format=dummy", "--device=cpu", f"--data-parallel-size={RANKS}"]
    flags += [f"--kv-cache-tokens={4 * CONTEXT}"]
    results = {}
    for policy in ["fair", "fcfs"]:
        with (
            wordy_model(config) as folder,
            held_log() as log,
            serve(args.binary, folder, *flags, f"--scheduling-policy={policy}", log=log) as server,
        ):
            results[policy] = run(server)

    print(f"{'':44}" + "".join(f"{policy:>10}" for policy in results))
    rows = {
        "a full prefill step, s": [one.full_step for one in results.values()],
        "chats' median time to the first token, s": [r.first_token(50) for r in results.values()],
        "their 99th percentile, s": [one.first_token(99) for one in results.values()],
        "the same, in full steps": [r.first_token(99) / r.full_step for r in results.values()],
        "the long prompts are done after, s": [one.long_prompts for one in results.values()],
        "tokens a second": [TOKENS / one.seconds for one in results.values()],
    }
    for name, values in rows.items():
        print(f"{name:44}" + "".join(f"{value:10.2f}" for value in values))
    fair, oldest_first = results.values()
    throughput = oldest_first.seconds / fair.seconds
    print(f"throughput, fair over oldest first: {throughput:.2f} (target: {LEAST_THROUGHPUT})")
    in_time = fair.first_token(99) <= MOST_STEPS * fair.full_step
    return 0 if in_time and throughput >= LEAST_THROUGHPUT else 1


if __name__ == "__main__":
    sys.exit(main())
