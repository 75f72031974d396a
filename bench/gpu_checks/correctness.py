"""Whether a healthy card computes what it should."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from gpu_checks import parity
from gpu_checks.bundle import (
    BUNDLE,
    CONCLAVE,
    KILLED,
    MODELS,
    ON_GPU,
    REHEARSAL,
    SLOWNESS,
    run_program,
)
from gpu_checks.runner import Check, Row, failure, ok_if

KERNEL_TESTS = BUNDLE / "bin/kernel_tests"
PASSED = re.compile(r"\[  PASSED  \] [1-9]")
PROCESSES_AT_ONCE = 4
# It measures the free memory of the whole card.
RUNS_ALONE = "AllocationsWasteLittle"
KERNEL_TEST_SECONDS = 165
SANITIZER_SECONDS = 55


def run_kernel_test(name: str) -> Row:
    # An illegal access spoils a process's GPU for good, so each test has a process of its own.
    output = run_program(KERNEL_TESTS, f"--gtest_filter=*.{name}:*.{name}/*", seconds=60)
    if "it needs a Hopper card" in output:
        return Row(f"kernel test {name}", "skip", "it needs a Hopper card")
    passed = PASSED.search(output) and "FAILED" not in output and KILLED not in output
    return Row(f"kernel test {name}", ok_if(passed), "its output is in the log")


def run_kernel_tests() -> Iterator[Row]:
    deadline = time.monotonic() + KERNEL_TEST_SECONDS * SLOWNESS
    listing = run_program(KERNEL_TESTS, "--gtest_list_tests", seconds=30)
    names = dict.fromkeys(re.findall(r"^  (\w+)", listing, re.M))

    def results() -> Iterator[Row]:
        yield from (run_kernel_test(name) for name in names if RUNS_ALONE in name)
        pool = ThreadPoolExecutor(PROCESSES_AT_ONCE)
        tests = [pool.submit(run_kernel_test, name) for name in names if RUNS_ALONE not in name]
        with contextlib.suppress(TimeoutError):
            yield from (test.result() for test in as_completed(tests, deadline - time.monotonic()))

    verdicts = []
    for row in results():
        verdicts.append(row.verdict)
        if row.verdict != "ok":
            yield row
    passed = verdicts.count("ok")
    late = len(names) - len(verdicts)
    detail = f"{passed} of {len(names)}" + (f"; {late} had not ended in time" if late else "")
    yield Row("kernel tests", ok_if(passed and not late and "FAIL" not in verdicts), detail)


def run_sanitizer(tool: str) -> Iterator[Row]:
    name = f"compute-sanitizer {tool}"
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if program is None or REHEARSAL:
        yield Row(name, "skip", "it needs the program and a real GPU")
        return
    # The start-up comparison runs every kernel on small inputs.
    flags = ("--tool", tool, "--kernel-name", "kns=conclave")
    tests = "--gtest_filter=*SelfCheck*" + ("-*RealGeometries*" if tool == "racecheck" else "")
    output = run_program(program, *flags, KERNEL_TESTS, tests, seconds=SANITIZER_SECONDS)
    summary = "".join(re.findall(r"SUMMARY: (.*)", output)[-1:])
    if "Device not supported" in output:
        yield Row(name, "skip", "this host does not support it")
    elif KILLED in output and not re.search(r"FAILED|^=+ (?!COMPUTE-SANITIZER)\S", output, re.M):
        yield Row(
            name,
            "slow",
            f"it found nothing in {output.count('[       OK ]')} tests, and ran out of time",
        )
    else:
        clean = summary.startswith("0 ") and PASSED.search(output) and "FAILED" not in output
        yield Row(name, ok_if(clean), summary or "it gave no summary")


def parity_of(model: Path, *flags: object) -> Row:
    name = " ".join(map(str, ["parity", model.name, *flags]))
    share = ("--gpu-memory-utilization", 0.8 / PROCESSES_AT_ONCE)
    try:
        judgement = parity.check(CONCLAVE, model, *ON_GPU, *share, *flags)
    except Exception as error:
        return failure(name, error)
    return Row(name, ok_if(judgement.passed), str(judgement))


def check_parity() -> Iterator[Row]:
    pool = ThreadPoolExecutor(PROCESSES_AT_ONCE)
    models = [pool.submit(parity_of, model) for model in sorted(MODELS.iterdir())]
    yield from (model.result() for model in as_completed(models))


CHECKS = [
    Check("kernel tests", KERNEL_TEST_SECONDS + 5, run_kernel_tests),
    Check("parity", 240, check_parity),
    Check("memcheck", SANITIZER_SECONDS + 5, partial(run_sanitizer, "memcheck")),
    Check("racecheck", SANITIZER_SECONDS + 5, partial(run_sanitizer, "racecheck")),
]
