"""Checks and measures Conclave on a GPU host, from the bundle that scripts/gpu-check builds.

It needs only Python's standard library, goes on past failures, and ends with one table. If PyTorch
is installed, it is measured too.
"""

import argparse
import importlib.util
import json
import math
import operator
import os
import random
import re
import shutil
import signal
import site
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import gpu_decode
from dummy_models import CUT_V4_FLASH, TINY_V4, model_folder
from server import serve

BUNDLE = Path(__file__).resolve().parent
CONCLAVE = BUNDLE / "bin/conclave"
KERNEL_TESTS = BUNDLE / "bin/kernel_tests"
# What scripts/gpu-check leaves in a bundle of the host harness's programs.
REHEARSAL = (BUNDLE / "rehearsal").exists()
HOST_ENVIRONMENT = dict(os.environ)

PASSED = re.compile(r"\[  PASSED  \] [1-9]")
# The same limit as in tests/gpu, which says why.
MEDIAN_ERROR = 0.05
TOTAL_SECONDS = 570
FLASH_BASE_FORMATS = {**gpu_decode.FP8_WEIGHTS, "expert_dtype": "fp8"}
# For an H100.
COPY_SHARE_TARGET = 0.7
# With 128 heads, arithmetic is the limit.
LATENT_COPY_SHARE_TARGETS = {"AttendToLatents/heads:16": 0.8, "AttendToLatents/heads:128": 0}
# By whether weights and cache are FP8, then by streams.
TOKENS_PER_SECOND_TARGETS = {False: {1: 250, 64: 2000}, True: {1: 300, 64: 4300}}

# What the checks so far have measured, by the names that gpu_torch.py uses and then by format.
own_seconds: dict[str, dict[str, float]] = defaultdict(dict)


@dataclass
class Row:
    name: str
    verdict: str  # ok, FAIL, slow or skip
    detail: str


def run_program(*command: object) -> str:
    """Returns its output, which it also shows. A failure is for the caller to find there."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    output = done.stdout.decode(errors="replace")
    print(output, file=sys.stderr)
    return output


def run_kernel_tests() -> Iterator[Row]:
    # An illegal access spoils a process's GPU for good, so each test has a process of its own.
    listing = run_program(KERNEL_TESTS, "--gtest_list_tests")
    names = dict.fromkeys(re.findall(r"^  (\w+)", listing, re.M))

    def verdict_of(name: str) -> str:
        output = run_program(KERNEL_TESTS, f"--gtest_filter=*.{name}:*.{name}/*")
        if "it needs a Hopper card" in output:
            return "skip"
        return "ok" if PASSED.search(output) and "FAILED" not in output else "FAIL"

    verdicts = []
    for name, verdict in zip(names, ThreadPoolExecutor(4).map(verdict_of, names), strict=True):
        verdicts.append(verdict)
        if verdict != "ok":
            yield Row(f"kernel test {name}", verdict, "see its output above")
    passed = verdicts.count("ok")
    clean = passed > 0 and "FAIL" not in verdicts
    yield Row("kernel tests", "ok" if clean else "FAIL", f"{passed} of {len(names)}")


def run_sanitizer(tool: str) -> Iterator[Row]:
    name = f"compute-sanitizer {tool}"
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if program is None or REHEARSAL:
        yield Row(name, "skip", "it needs the program and a real GPU")
        return
    # The start-up comparison runs every kernel on small inputs.
    flags = ("--tool", tool, "--kernel-name", "kns=conclave")
    output = run_program(program, *flags, KERNEL_TESTS, "--gtest_filter=*SelfCheck*")
    summary = "".join(re.findall(r"SUMMARY: (.*)", output)[-1:])
    if "Device not supported" in output:
        yield Row(name, "skip", "this host does not support it")
    else:
        clean = summary.startswith("0 ") and PASSED.search(output) and "FAILED" not in output
        yield Row(name, "ok" if clean else "FAIL", summary or "it gave no summary")


def score(model: Path, *flags: object) -> tuple[list[Any], float]:
    """The server's answers to the model's prompts, and their median error against transformers."""
    cases = json.loads((model / "expected.json").read_text())

    def answer(case: dict[str, Any]) -> tuple[list[float], list[float]]:
        prompt, greedy = case["prompt"], case["greedy"]
        scored = server.complete(prompt + greedy, max_tokens=1, prompt_logprobs=0)
        rows = zip((prompt + greedy)[1:], scored["prompt_logprobs"][1:], strict=True)
        decoded = server.complete(prompt, max_tokens=len(greedy), logprobs=0)
        # Once rounding has changed a token, the reference no longer applies.
        same = [*map(operator.eq, decoded["token_ids"], greedy), False].index(False)
        logprobs = decoded["logprobs"]["token_logprobs"][:same]
        return [row[str(token)]["logprob"] for token, row in rows], logprobs

    small = ("--kv-cache-tokens", 4096, "--max-num-batched-tokens", 256)
    with serve(CONCLAVE, model, "--device", "cuda", *small, *flags) as server:
        answers = list(ThreadPoolExecutor().map(answer, cases))
    prefill: list[float] = []
    decode: list[float] = []
    for case, (scored, decoded) in zip(cases, answers, strict=True):
        expected = case["logprobs"]
        prefill += (abs(a - b) for a, b in zip(scored, expected, strict=True))
        decode += (
            abs(a - b) for a, b in zip(decoded, expected[len(case["prompt"]) - 1 :], strict=False)
        )
    if len(decode) < 2 * len(cases):
        return answers, math.inf
    return answers, max(statistics.median(prefill), statistics.median(decode))


def check_parity(model: Path, *flags: object) -> Iterator[Row]:
    error = score(model, *flags)[1]
    name = " ".join(map(str, ["parity", model.name, *flags]))
    yield Row(name, "ok" if error < MEDIAN_ERROR else "FAIL", f"median error {error:.4f}")


def check_determinism(model: Path) -> Iterator[Row]:
    alone = score(model, "--deterministic", "--enforce-eager", "--max-num-seqs", 1)[0]
    for name, flags in {"graphs": (), "exact counts": ("--max-padded-exchange-mib", 0)}.items():
        same = score(model, "--deterministic", "--data-parallel-size", 2, *flags)[0] == alone
        detail = "the same bits as one rank" if same else "differs from one rank"
        yield Row(f"two NCCL ranks, deterministic, {name}", "ok" if same else "FAIL", detail)


def check_deepseek_v4() -> Iterator[Row]:
    config = {**(TINY_V4 if REHEARSAL else CUT_V4_FLASH), **FLASH_BASE_FORMATS}
    # Past this, the indexer has to choose among the compressed entries.
    selective = 4 * config["index_topk"]
    prompts = [
        random.Random(n).choices(range(config["vocab_size"]), k=n) for n in (5, selective + 12)
    ]
    count = 8 if REHEARSAL else 160

    def generate(*more: object) -> tuple[list[Any], float]:
        """The tokens and log-probabilities for each prompt, and how many tokens were drafted."""
        flags = ("--load-format", "dummy", "--device", "cuda", "--deterministic")
        cache = (
            "--kv-cache-dtype",
            "fp8",
            "--block-size",
            256,
            "--max-model-len",
            2 * selective + 256,
        )
        limits = ("--max-num-seqs", 2, "--max-num-batched-tokens", selective // 2)
        with (
            model_folder(config) as folder,
            serve(CONCLAVE, folder, *flags, *cache, *limits, *more) as server,
        ):
            complete = partial(server.complete, max_tokens=count, logprobs=0)
            answers = [
                (choice["token_ids"], choice["logprobs"]["token_logprobs"])
                for choice in ThreadPoolExecutor().map(complete, prompts)
            ]
            return answers, server.metrics()["vllm:spec_decode_num_draft_tokens_total"]

    mtp = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    answers, drafted = generate("--data-parallel-size", 2, "--speculative-config", mtp)
    generated = sum(len(tokens) for tokens, _ in answers)
    yield Row(
        "DeepSeek V4, two ranks, FP8 cache, MTP",
        "ok" if generated == count * len(prompts) and drafted > 0 else "FAIL",
        f"{generated} tokens generated, {drafted:.0f} drafted",
    )
    same = answers == generate()[0]
    detail = "the same bits" if same else "the answers differ"
    yield Row("DeepSeek V4 against one rank without MTP", "ok" if same else "FAIL", detail)


def speed_verdict(value: float, target: float) -> str:
    return "ok" if REHEARSAL or value >= target else "slow"


def measure_kernels() -> Iterator[Row]:
    with tempfile.NamedTemporaryFile("r") as report:
        flags = ["--benchmark_filter=^cuda/", f"--benchmark_out={report.name}"]
        run_program(BUNDLE / "bin/kernel_bench", *flags, *(["--tiny"] if REHEARSAL else []))
        reported = json.load(report)["benchmarks"]
    for case in reported:
        if case.get("error_occurred"):
            yield Row(case["name"], "FAIL", case["error_message"])
    cases = {
        case["name"].removeprefix("cuda/").split("/iterations")[0]: case
        for case in reported
        if "FLOP" in case
    }
    for name, case in cases.items():
        own_seconds[name]["FP8" if "Float8" in name else "bfloat16"] = case["real_time"] / 1e6
    first = next(case for case in cases.values() if "copy_bytes" in case)
    yield Row("copy bandwidth", "ok", f"{first['copy_bytes'] / 1e9:.0f} GB/s, {first['label']}")
    for name, case in cases.items():
        rate = f"{case['FLOP'] / 1e12:.0f} TFLOP/s"
        if share := case.get("copy_share"):
            target = LATENT_COPY_SHARE_TARGETS.get(name.split("/rows")[0], COPY_SHARE_TARGET)
            detail = f"{share:.0%} of the copy bandwidth, {rate}"
            yield Row(name, speed_verdict(share, target), detail)
        elif "/library/" in name:
            gain = cases[name.replace("/library/", "/portable/")]["real_time"] / case["real_time"]
            detail = f"{rate}, {gain:.2f} times the portable kernel's speed"
            yield Row(name, speed_verdict(gain, 1), detail)


def measure_decode(fp8: bool) -> Iterator[Row]:
    for result in gpu_decode.run(CONCLAVE, REHEARSAL, fp8):
        load, rate = result.load, result.tokens_per_second
        own_seconds[f"step/{load.streams}"]["FP8" if fp8 else "bfloat16"] = load.streams / rate
        yield Row(
            f"decode{' in FP8' if fp8 else ''}, {load.streams} streams at {load.context} tokens",
            speed_verdict(rate, TOKENS_PER_SECOND_TARGETS[fp8].get(load.streams, 0)),
            f"{rate:.0f} tokens/s, {result.distinct_experts:.1f} distinct experts a layer",
        )


def measure_pytorch() -> Iterator[Row]:
    if importlib.util.find_spec("torch") is None:
        yield Row("PyTorch", "skip", "it is not installed")
        return
    # It has libraries of its own, which the bundle's must not replace.
    command = [sys.executable, str(BUNDLE / "gpu_torch.py"), *(["--tiny"] if REHEARSAL else [])]
    baseline = subprocess.run(
        command, env=HOST_ENVIRONMENT, capture_output=True, text=True, check=False
    )
    if baseline.returncode != 0:
        # Such as a build without CUDA, or too old for the grouped multiply.
        yield Row("PyTorch", "skip", baseline.stderr.strip().rpartition("\n")[2])
        return
    for name, seconds in json.loads(baseline.stdout).items():
        detail = f"{seconds * 1e6:.0f} us in bfloat16"
        for stored, own in own_seconds[name].items():
            detail += f"; Conclave in {stored} has {seconds / own:.2f} times its speed"
        yield Row(f"PyTorch {name}", "ok", detail)


def all_checks() -> list[tuple[str, int, Callable[[], Iterator[Row]]]]:
    """Each has a name and its most seconds. All of them share TOTAL_SECONDS."""
    models = sorted((BUNDLE / "models").iterdir())
    moe = BUNDLE / "models/qwen3-moe-aligned"
    return [
        ("kernel tests", 75, run_kernel_tests),
        *((f"parity {model.name}", 10, partial(check_parity, model)) for model in models),
        ("two NCCL ranks", 30, partial(check_parity, moe, "--data-parallel-size", 2)),
        ("two NCCL ranks, deterministic", 50, partial(check_determinism, moe)),
        ("DeepSeek V4", 90, check_deepseek_v4),
        ("kernel benchmarks", 70, measure_kernels),
        ("decode in FP8", 90, partial(measure_decode, fp8=True)),
        ("decode in bfloat16", 120, partial(measure_decode, fp8=False)),
        ("PyTorch", 45, measure_pytorch),
        *((tool, 35, partial(run_sanitizer, tool)) for tool in ("memcheck", "racecheck")),
    ]


def set_library_path() -> None:
    """Adds the bundle's libraries, and NCCL and cuBLAS where pip's nvidia packages put them."""
    packages = [*site.getsitepackages(), site.getusersitepackages(), *sys.path]
    folders = [BUNDLE / "lib/conclave", os.environ.get("LD_LIBRARY_PATH", "")]
    if not REHEARSAL:
        folders += [lib for folder in packages for lib in Path(folder).glob("nvidia/*/lib")]
        folders += ["/usr/local/cuda/lib64"]
    os.environ["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys(filter(None, map(str, folders))))


def out_of_time(*_: object) -> NoReturn:
    raise RuntimeError("it ran out of time")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the checks whose names have one of these"
    )
    words = parser.parse_args().words
    set_library_path()
    if REHEARSAL:
        os.environ.setdefault("CONCLAVE_CUDA_HOST_CAPABILITY", "90")
    signal.signal(signal.SIGALRM, out_of_time)

    start = time.monotonic()
    rows: list[Row] = []
    for name, seconds, check in all_checks():
        if words and not any(word in name for word in words):
            continue
        print(f"== {name}", file=sys.stderr, flush=True)
        left = max(int(TOTAL_SECONDS - (time.monotonic() - start)), 1)
        signal.alarm(seconds * 20 if REHEARSAL else min(seconds, left))
        try:
            for row in check():
                rows.append(row)
        except Exception as error:
            rows.append(Row(name, "FAIL", f"{type(error).__name__}: {error}"[:120]))
        signal.alarm(0)

    print("\n| Check | Result | Detail |\n|---|---|---|")
    for row in rows:
        print(f"| {row.name} | {row.verdict} | {row.detail.strip()} |")
    where = "in the host harness, where speeds mean nothing" if REHEARSAL else "on this GPU"
    print(f"\n{time.monotonic() - start:.0f} s {where}")
    return int(not rows or any(row.verdict in ("FAIL", "slow") for row in rows))


if __name__ == "__main__":
    # A check that ran out of time may have left threads that wait on a hung GPU.
    status = main()
    sys.stdout.flush()
    os._exit(status)
