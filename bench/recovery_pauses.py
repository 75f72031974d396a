"""Measures how long a stream stands still when another rank drains, rejoins or is killed.

The checkpoint has Qwen3-30B-A3B's layers in AutoAWQ's GEMM layout, and so gigabytes of experts.
`serve` replaces the rank, and the survivors have room for its experts meanwhile.
"""

import argparse
import itertools
import os
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hollow_checkpoint import HollowModel
from load_time import GIB, fill, forget
from server import DEFAULT_BINARY, Server, held_log, serve

CONTEXT = 8192
UNDISTURBED_TOKENS = 30
# An event's window goes on for these, so that it includes the freeing of adopted experts.
TOKENS_AFTER = 10


@dataclass(frozen=True)
class Window:
    seconds: float
    gaps: list[float]  # between the stream's tokens


def watch(stream: Iterator[list[int]], is_over: Callable[[], bool], tokens_after: int) -> Window:
    times = [time.perf_counter()]
    while not is_over():
        next(stream)
        times.append(time.perf_counter())
    seconds = times[-1] - times[0]
    times += [time.perf_counter() for _ in itertools.islice(stream, tokens_after)]
    return Window(seconds, [later - earlier for earlier, later in itertools.pairwise(times)])


def play_round(server: Server, cold_files: list[Path]) -> Iterator[tuple[str, Window]]:
    stream = server.stream([1], max_tokens=CONTEXT - 1, temperature=1, seed=1)
    next(stream)

    def signal_an_idle_rank(number: int) -> int:
        forget(cold_files)
        pid = next(int(rank["pid"]) for rank in server.ranks() if not rank["running_requests"])
        os.kill(pid, number)
        return pid

    def is_whole_without(pid: int) -> bool:
        return all(rank["state"] == "ready" and rank["pid"] != pid for rank in server.ranks())

    yield "none", watch(stream, lambda: True, UNDISTURBED_TOKENS)
    drained = signal_an_idle_rank(signal.SIGTERM)
    yield "drain", watch(stream, lambda: drained not in server.pids(), 0)
    yield "rejoin", watch(stream, lambda: is_whole_without(drained), TOKENS_AFTER)
    killed = signal_an_idle_rank(signal.SIGKILL)
    yield "kill", watch(stream, lambda: is_whole_without(killed), TOKENS_AFTER)


def report(windows: dict[str, list[Window]]) -> None:
    def pause(event: str) -> float:
        return statistics.median(max(window.gaps) for window in windows[event])

    print("| Event | Lasts | Time between tokens | Pause | Longest pause | Against a kill's |")
    print("|---|--:|--:|--:|--:|--:|")
    for event, rounds in windows.items():
        seconds = statistics.median(window.seconds for window in rounds)
        gaps = [gap for window in rounds for gap in window.gaps]
        print(
            f"| {event} | {seconds:.1f} s | {statistics.median(gaps):.3f} s | {pause(event):.2f} s "
            f"| {max(gaps):.2f} s | {pause(event) / pause('kill'):.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm", action="store_true", help="leave the files in the page cache")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=flags.folder) as folder, held_log() as log:
        model = HollowModel(flags.layers, awq=True)
        model.write(Path(folder))
        files = sorted(Path(folder).glob("*.safetensors"))
        for file in files:
            fill(file)
        print(f"{model.expert_bytes() / GIB:.2f} GiB of experts on {flags.ranks} ranks", flush=True)
        layout = ("--device", flags.device, "--data-parallel-size", flags.ranks, "--spare-ranks", 1)
        sizes = ("--max-model-len", CONTEXT, "--kv-cache-tokens", 2 * CONTEXT)
        windows: dict[str, list[Window]] = defaultdict(list)
        with serve(flags.binary, folder, *layout, *sizes, log=log) as server:
            for _ in range(flags.rounds):
                for event, window in play_round(server, [] if flags.warm else files):
                    windows[event].append(window)
                while server.metrics()["vllm:num_requests_running"]:
                    time.sleep(0.05)
    report(windows)


if __name__ == "__main__":
    main()
