"""How fast the card runs the kernels and whole steps, beside targets for an H100."""

import importlib.util
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gpu_decode
import gpu_rank

from gpu_checks.bundle import (
    BUNDLE,
    CONCLAVE,
    HOST_ENVIRONMENT,
    ON_GPU,
    REHEARSAL,
)
from gpu_checks.runner import Check, Row, Verdict, failure

COPY_SHARE_TARGET = 0.8
# With 128 heads, arithmetic is the limit, and only Hopper's own instructions can reach it.
FLOP_TARGETS = {
    f"AttendToLatents{cache}{maker}/heads:128": target
    for cache in ("", "/fp8")
    for maker, target in (("", 0), ("/library", 500e12))
}
# By whether weights and cache are FP8, then by streams.
TOKENS_PER_SECOND_TARGETS = {False: {1: 250, 64: 2000}, True: {1: 300, 64: 4300}}

# Loading the whole of V3's rank, 56 GiB, for each way of serving it would take most of this part.
RANK_LAYERS = 2 if REHEARSAL else 6
RANK_LOAD = gpu_rank.TINY_LOAD if REHEARSAL else replace(gpu_rank.REAL_LOAD, streams=(1, 8, 32, 96))

KERNEL_BENCH = BUNDLE / "bin/kernel_bench"
TINY = ["--tiny"] if REHEARSAL else []


def record_time(times: Path, name: str, stored: str, seconds: float) -> None:
    """Keeps a time for a later check's process. `name` is that of gpu_torch.py."""
    with times.open("a") as file:
        print(json.dumps([name, stored, seconds]), file=file)


def speed_verdict(value: float, target: float) -> Verdict:
    return "ok" if REHEARSAL or value >= target else "slow"


def benchmark_cases() -> Iterator[dict[str, Any]]:
    """Yields each as it ends. The report is one JSON object, indented, and flushed case by case."""
    command = [str(KERNEL_BENCH), "--benchmark_filter=^cuda/", "--benchmark_format=json"]
    with subprocess.Popen([*command, *TINY], stdout=subprocess.PIPE, text=True) as bench:
        assert bench.stdout is not None
        lines: list[str] = []
        for line in bench.stdout:
            lines = [line] if line == "    {\n" else [*lines, line]
            if line.startswith("    }") and lines[0] == "    {\n":
                yield json.loads("".join(lines).rstrip(",\n"))
    if bench.returncode != 0:
        raise RuntimeError(f"kernel_bench ended with status {bench.returncode}")


def measure_kernels(times: Path) -> Iterator[Row]:
    cases: dict[str, dict[str, Any]] = {}
    for case in benchmark_cases():
        if case.get("error_occurred"):
            yield Row(case["name"], "FAIL", case["error_message"])
        if "FLOP" not in case:
            continue
        if "copy_bytes" in case and not any("copy_bytes" in each for each in cases.values()):
            yield Row(
                "copy bandwidth", "ok", f"{case['copy_bytes'] / 1e9:.0f} GB/s, {case['label']}"
            )
        name = case["name"].removeprefix("cuda/").split("/iterations")[0]
        cases[name] = case
        record_time(times, name, "FP8" if "Float8" in name else "bfloat16", case["real_time"] / 1e6)
        if share := case.get("copy_share"):
            flop = FLOP_TARGETS.get(name.split("/rows")[0])
            goal = (share, COPY_SHARE_TARGET) if flop is None else (case["FLOP"], flop)
            detail = f"{share:.0%} of the copy bandwidth, {case['FLOP'] / 1e12:.0f} TFLOP/s"
            yield Row(name, speed_verdict(*goal), detail)
            continue
        library, portable = (
            name.replace("/portable/", "/library/"),
            name.replace("/library/", "/portable/"),
        )
        if library != portable and library in cases and portable in cases:
            gain = cases[portable]["real_time"] / cases[library]["real_time"]
            rate = f"{cases[library]['FLOP'] / 1e12:.0f} TFLOP/s"
            yield Row(
                library,
                speed_verdict(gain, 1),
                f"{rate}, {gain:.2f} times the portable kernel's speed",
            )
    if not cases:
        yield Row("kernel benchmarks", "FAIL", "none ran")


def measure_decode(times: Path, fp8: bool) -> Iterator[Row]:
    for result in gpu_decode.run(CONCLAVE, REHEARSAL, fp8, *ON_GPU):
        load, rate = result.load, result.tokens_per_second
        record_time(
            times, f"step/{load.streams}", "FP8" if fp8 else "bfloat16", load.streams / rate
        )
        yield Row(
            f"decode{' in FP8' if fp8 else ''}, {load.streams} streams at {load.context} tokens",
            speed_verdict(rate, TOKENS_PER_SECOND_TARGETS[fp8].get(load.streams, 0)),
            f"{rate:.0f} tokens/s, {result.distinct_experts:.1f} distinct experts a layer",
        )


def measure_ranks() -> Iterator[Row]:
    groups = gpu_rank.TINY_GROUPS if REHEARSAL else gpu_rank.REAL_GROUPS
    # The most useful come first, in case time runs out.
    for deterministic, cache_type, (model, whole) in itertools.product(
        (False, True), ("fp8", "bfloat16"), groups.items()
    ):
        serving = gpu_rank.Serving(cache_type, deterministic)
        name = f"{model}, 1 of {whole.ranks} ranks, {serving}"
        timed = gpu_rank.cut_down(whole, RANK_LAYERS)
        try:
            for index, result in enumerate(gpu_rank.run(KERNEL_BENCH, timed, RANK_LOAD, serving)):
                if index == 0:
                    yield Row(name, "ok", result.device)
                load = f"{result.streams} streams at {RANK_LOAD.context} tokens"
                yield Row(f"{name}, {load}", "ok", gpu_rank.describe(result, timed, whole))
        except RuntimeError as error:
            yield failure(name, error)


def measure_pytorch(times: Path) -> Iterator[Row]:
    if importlib.util.find_spec("torch") is None:
        yield Row("PyTorch", "skip", "it is not installed")
        return
    # It has libraries of its own, which the bundle's must not replace.
    command = [sys.executable, str(BUNDLE / "gpu_torch.py"), *TINY]
    baseline = subprocess.run(
        command,
        env=HOST_ENVIRONMENT,
        capture_output=True,
        text=True,
        check=False,
    )
    if baseline.returncode != 0:
        # Such as a build without CUDA, or too old for the grouped multiply.
        yield Row("PyTorch", "skip", baseline.stderr.strip().rpartition("\n")[2])
        return
    own_times = [json.loads(line) for line in times.read_text().splitlines()]
    for name, seconds in json.loads(baseline.stdout).items():
        detail = f"{seconds * 1e6:.0f} us in bfloat16"
        for _, stored, own in (time for time in own_times if time[0] == name):
            detail += f"; Conclave in {stored} has {seconds / own:.2f} times its speed"
        yield Row(f"PyTorch {name}", "ok", detail)


def checks(times: Path) -> list[Check]:
    """`times` is an empty file."""
    return [
        Check("kernel benchmarks", 125, partial(measure_kernels, times), "slow"),
        Check("decode in FP8", 130, partial(measure_decode, times, fp8=True), "slow"),
        Check("decode in bfloat16", 160, partial(measure_decode, times, fp8=False), "slow"),
        Check("one rank of a group", 90, measure_ranks, "slow"),
        Check("PyTorch", 70, partial(measure_pytorch, times), "skip"),
    ]
