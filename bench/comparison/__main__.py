"""Gives the engines their turns. bench/compare starts it, and describes the options."""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from comparison import report
from comparison.conclave import Conclave
from comparison.llama import LlamaCpp, as_flags
from comparison.models import CONFIG, Models
from comparison.rows import ROUTING, ROWS, Results, Row, Runner, Series
from comparison.workloads import GB, Engine, Quantity, Samples

ENGINES = ["conclave", "llama.cpp"]


def parse_options() -> argparse.Namespace:
    rows = [row.name for row in ROWS]
    parser = argparse.ArgumentParser("bench/compare")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, metavar="ROW")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--head", choices=["float16", "int4"], default="float16")
    parser.add_argument("--retune", action="store_true")
    parser.add_argument("--binary", type=Path)
    parser.add_argument("--serve-flags", type=shlex.split, default=[])
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    if (options.rounds is not None and options.rounds < 1) or not 1 <= options.threads <= cores:
        parser.error(f"--rounds must be at least 1, and --threads from 1 to {cores}")
    if options.threads % 2 and "two_ranks" in options.rows and "conclave" in options.engines:
        parser.error("the row two_ranks needs an even number of --threads")
    if options.binary and not options.binary.is_file():
        parser.error(f"--binary: {options.binary} is not a file")
    for path in filter(None, (options.json, options.plot)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder for {path}")
    return options


@cache
def provide(name: str) -> Path:
    command = [str(Path(__file__).with_name("provide")), name]
    return Path(subprocess.check_output(command, text=True).strip())


def read_bandwidth(reader: Path, threads: int, *_: object) -> Samples:
    return {Quantity.READ: [float(subprocess.check_output([reader, str(threads)])) / GB]}


def prepare(runner: Runner, models: Models, options: argparse.Namespace) -> Engine:
    if runner == Runner.LLAMA:
        return LlamaCpp(provide("llama.cpp"), models.gguf(), options.threads)
    if runner == Runner.READER:
        return partial(read_bandwidth, provide("reader"), options.threads)
    binary = options.binary.absolute() if options.binary else provide("conclave")
    ours = partial(Conclave, binary, threads=options.threads, flags=options.serve_flags)
    match runner:
        case Runner.OURS:
            return ours(models.safetensors())
        case Runner.TWO_RANKS:
            return ours(models.safetensors(), ranks=2)
        case Runner.FP8:
            return ours(models.safetensors("fp8"))
        case Runner.FP4:
            return ours(models.safetensors("mxfp4"))
        case Runner.FAST:
            return ours(models.real_int4())
        case Runner.EXACT:
            return ours(models.real_int4(), flags=[*options.serve_flags, "--dtype", "float32"])


def rounds_of_series(rows: Sequence[Row], options: argparse.Namespace) -> dict[Series, int]:
    wanted: dict[Series, int] = {}
    for row in rows:
        for side in row.sides:
            if side.runner.engine in options.engines:
                wanted[side] = max(wanted.get(side, 0), options.rounds or row.rounds)
    if Series(ROUTING.runner, ROUTING.workload, Quantity.DECODE) in wanted:
        wanted[ROUTING] = 1
    return wanted


@contextmanager
def noting_failure(runner: Runner, failed: set[Runner]) -> Iterator[None]:
    """A full disk or a refused download costs one runner's rows, and not the whole run."""
    try:
        yield
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        print(f"compare: {runner}: {error}", file=sys.stderr)
        failed.add(runner)


def take_turns(
    wanted: Mapping[Series, int], engines: Mapping[Runner, Engine], failed: set[Runner]
) -> Results:
    """One engine runs at a time, right after its rival, so that a slow spell falls on both."""
    results: dict[Series, list[float]] = defaultdict(list)
    for round_number in range(1, max(wanted.values(), default=0) + 1):
        due = {each for each, rounds in wanted.items() if round_number <= rounds}
        for workload in dict.fromkeys(each.workload for each in wanted):
            for runner, engine in engines.items():
                quantities = {q for q in Quantity if Series(runner, workload, q) in due}
                if not quantities or runner in failed:
                    continue
                with noting_failure(runner, failed):
                    samples = engine(workload, quantities)
                    for quantity in quantities:
                        results[Series(runner, workload, quantity)] += samples[quantity]
                    figures = report.figures({each: samples[each] for each in sorted(quantities)})
                    turn = f"round {round_number}, {workload.name}, {runner}"
                    print(f"{turn}: {figures}", file=sys.stderr)
    return dict(results)


def processor_name() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else os.uname().machine


def uniform_active_experts(tokens: int) -> float:
    experts, chosen = CONFIG["num_experts"], CONFIG["num_experts_per_tok"]
    return float(experts * (1 - (1 - chosen / experts) ** tokens))


def main() -> None:
    options = parse_options()
    rows = [row for row in ROWS if row.name in options.rows]
    wanted = rounds_of_series(rows, options)
    models = Models(provide("models"), options.head)
    engines: dict[Runner, Engine] = {}
    failed: set[Runner] = set()
    for runner in Runner:
        if any(each.runner == runner for each in wanted):
            with noting_failure(runner, failed):
                engines[runner] = prepare(runner, models, options)

    facts: dict[str, Any] = {"processor": processor_name(), "threads": options.threads}
    facts |= {"head": options.head, "serve_flags": options.serve_flags}
    if isinstance(llama := engines.get(Runner.LLAMA), LlamaCpp):
        if options.retune:
            llama.trials_file.unlink(missing_ok=True)
        with noting_failure(Runner.LLAMA, failed):
            facts["llama.cpp"] = {
                row.name: as_flags(llama.best_settings(row.workload, row.quantity))
                for row in rows
                if row.baseline == Runner.LLAMA
            }

    results = take_turns(wanted, engines, failed)
    title = f"{facts['processor']}, {options.threads} threads, {options.head} head"
    print(title, report.table(rows, results), sep="\n")
    if ROUTING in results:
        active, streams = statistics.median(results[ROUTING]), ROUTING.workload.streams
        facts["active_experts"] = active
        print(
            f"{streams} streams use {active:.1f} experts of a layer in a step; "
            f"uniform routing would use {uniform_active_experts(streams):.1f}"
        )
    summary = report.summary(rows, results)
    if options.json:
        options.json.write_text(json.dumps(summary | facts, indent=2) + "\n")
    if summary["ratios"]:
        path = options.plot or provide("plot")
        path.parent.mkdir(exist_ok=True)
        report.plot(rows, results, title, path)
        print(f"the plot is {path}")
    if failed:
        raise RuntimeError(f"rows are missing, since these failed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare: {error}")
