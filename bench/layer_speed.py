"""Shows, on the CPU, what share of the read bandwidth one stream of each kind of layer gets, and
how its decode step grows to ten times the context.

The models are those of layer_kinds.py. Caches and recurrent states are not counted as weights.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
from pathlib import Path

from dummy_models import model_folder
from layer_kinds import CUTS, Config
from server import DEFAULT_BINARY, Server, held_log, serve

PROVIDE = Path(__file__).resolve().parent / "comparison/provide"
SHORT_PROMPT = 16
BFLOAT16_BYTES = 2


def weight_bytes_per_token(binary: Path, folder: Path, config: Config) -> float:
    """A token reads its share of the experts, and of an embedding that is not the head one row."""
    command = [str(binary), "check", str(folder), "--load-format=dummy", "--json"]
    report = json.loads(subprocess.check_output(command))
    rank, model = report["rank"], report["architecture"]
    unread = rank["expert_bytes"] * (1 - model["experts_per_token"] / model["experts"])
    if not model["family"].startswith("Gemma"):
        unread += BFLOAT16_BYTES * config["vocab_size"] * config["hidden_size"]
    return float(rank["weight_bytes"] - unread)


def step_seconds(server: Server, prompt: list[int], steps: int) -> float:
    times = server.token_times(prompt, 1 + steps)
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def report(options: argparse.Namespace, name: str, reader: str) -> None:
    config = CUTS[name].config
    flags = ("--load-format=dummy", "--device=cpu", "--threads", options.threads, *options.flag)
    with (
        model_folder(config) as folder,
        held_log() as log,
        serve(options.binary, folder, *flags, log=log) as server,
    ):
        read = weight_bytes_per_token(options.binary, folder, config)
        prompt = random.choices(range(config["vocab_size"]), k=SHORT_PROMPT + 10 * options.context)
        rounds = [
            (
                step_seconds(server, prompt[:SHORT_PROMPT], options.steps),
                float(subprocess.check_output([reader, str(options.threads)])),
            )
            for _ in range(options.rounds)
        ]
        seconds = statistics.median(step for step, _ in rounds)
        share = statistics.median(read / step / bandwidth for step, bandwidth in rounds)
        row = f"{name:20} {read / 1e6:10.0f} {1000 * seconds:9.1f} {share:9.2f}"
        if options.context > 0:
            near, far = (
                step_seconds(server, prompt[: times * options.context], options.steps)
                for times in (1, 10)
            )
            row += f" {1000 * near:10.1f} {1000 * far:10.1f} {far / near:7.2f}"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--models", nargs="+", choices=CUTS, default=list(CUTS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--context", type=int, default=1000, help="the shorter; 0 skips both")
    parser.add_argument("--steps", type=int, default=40, help="timed in each case")
    parser.add_argument("--rounds", type=int, default=3, help="of the short context and the reader")
    parser.add_argument("--flag", action="append", default=[], help="for `conclave serve`")
    options = parser.parse_args()

    random.seed(0)
    reader = subprocess.check_output([PROVIDE, "reader"], text=True).strip()
    near, far = f"ms at {options.context}", f"at {10 * options.context}"
    print(f"{'':20} MB a token ms a step bandwidth {near:>10} {far:>10}  growth")
    for name in options.models:
        report(options, name, reader)


if __name__ == "__main__":
    main()
