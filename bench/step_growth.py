"""Shows how the time of a decode step grows with the ranks, and with the context, on the CPU.

The model has Qwen3-30B-A3B's layers in 4 bits, and a small vocabulary so that the head hides
nothing. The same streams are spread over more and more ranks of one thread each. Ranks that
outnumber the cores take turns, so the processor time of a step is given too.
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dummy_models import QWEN3_30B_A3B
from seeded_model import SeededModel
from server import DEFAULT_BINARY, Server, held_log, processor_seconds, serve

VOCABULARY = 4096
# The processor time includes the prompts'.
SHORT_PROMPT = 1


@contextmanager
def start(options: argparse.Namespace, folder: Path, *flags: object) -> Iterator[Server]:
    with (
        held_log() as log,
        serve(options.binary, folder, "--device=cpu", *flags, log=log) as server,
    ):
        yield server


def step_seconds(server: Server, streams: int, context: int, steps: int) -> float:
    """The median wait for a stream's next token."""
    prompts = [random.choices(range(VOCABULARY), k=context) for _ in range(streams)]
    return statistics.median(
        later - earlier
        for times in server.stream_times(prompts, 1 + steps)
        for earlier, later in itertools.pairwise(times)
    )


def report_ranks(options: argparse.Namespace, folder: Path) -> None:
    print(f"{options.streams} streams, on {len(os.sched_getaffinity(0))} cores")
    print("  ranks  ms a step  growth  processor ms a step  waiting for peers")
    first = None
    for ranks in options.ranks:
        with start(options, folder, "--data-parallel-size", ranks, "--threads", 1) as server:
            pids = server.pids()
            before = processor_seconds(*pids)
            seconds = step_seconds(server, options.streams, SHORT_PROMPT, options.steps)
            spent, metrics = processor_seconds(*pids) - before, server.metrics()
        steps = metrics["conclave_step_seconds_count"] / ranks
        waiting = metrics["conclave_exchange_seconds_total"] / metrics["conclave_step_seconds_sum"]
        first = first or seconds
        print(
            f"{ranks:7} {1000 * seconds:10.2f} {seconds / first:7.2f} "
            f"{1000 * spent / steps:20.2f} {waiting:18.0%}",
            flush=True,
        )


def report_contexts(options: argparse.Namespace, folder: Path) -> None:
    print("one stream, on one rank")
    print("context  ms a step  growth")
    first = None
    with start(options, folder) as server:
        for context in options.contexts:
            seconds = step_seconds(server, 1, context, options.steps)
            first = first or seconds
            print(f"{context:7} {1000 * seconds:10.2f} {seconds / first:7.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--streams", type=int, default=16, help="in all, whatever the ranks")
    parser.add_argument("--contexts", type=int, nargs="+", default=[1200, 4000, 12000])
    parser.add_argument("--steps", type=int, default=200, help="timed in each case")
    options = parser.parse_args()

    random.seed(0)
    config = {**QWEN3_30B_A3B, "num_hidden_layers": options.layers, "vocab_size": VOCABULARY}
    with tempfile.TemporaryDirectory() as name:
        SeededModel(config).write(Path(name))
        report_ranks(options, Path(name))
        report_contexts(options, Path(name))


if __name__ == "__main__":
    main()
