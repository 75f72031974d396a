"""Measures decode speed through the server at the shapes of Qwen3-30B-A3B, with dummy weights.

It counts only the time in which every stream is decoding, from the server's own metrics.
"""

import argparse
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from dummy_models import QWEN3_30B_A3B, TINY_QWEN3, model_folder
from server import DEFAULT_BINARY, Server, serve


@dataclass(frozen=True)
class Load:
    streams: int
    context: int  # halfway through the output
    output: int


@dataclass(frozen=True)
class Result:
    load: Load
    tokens_per_second: float
    distinct_experts: float  # in a layer of a step, on average


REAL_LOADS = [Load(1, 300, 512), Load(64, 1200, 256)]
TINY_LOADS = [Load(1, 70, 128), Load(3, 70, 128)]
FP8_WEIGHTS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def measure(server: Server, load: Load, vocabulary_size: int) -> Result:
    prompts = [
        random.choices(range(vocabulary_size), k=load.context - load.output // 2)
        for _ in range(load.streams)
    ]
    before = server.metrics()
    samples: list[tuple[float, dict[str, float]]] = []
    # Not a with block, whose end would wait for streams that have hung.
    pool = ThreadPoolExecutor(load.streams)
    streams = [pool.submit(server.token_times, p, load.output, temperature=1) for p in prompts]
    while not any(stream.done() for stream in streams):
        time.sleep(0.02)
        now = {name: value - before[name] for name, value in server.metrics().items()}
        started = now["vllm:time_to_first_token_seconds_count"]
        if started == load.streams and now["vllm:request_success_total"] == 0:
            samples.append((time.perf_counter(), now))
    for stream in streams:
        stream.result()
    if len(samples) < 2:
        raise RuntimeError(
            f"{load.streams} streams never decoded together; is the cache too small?"
        )
    (start, first), (end, last) = samples[0], samples[-1]
    change = {name: last[name] - first.get(name, 0) for name in last}
    return Result(
        load,
        change["vllm:generation_tokens_total"] / (end - start),
        change["conclave_active_experts_sum"] / change["conclave_active_experts_count"],
    )


def run(binary: Path, tiny: bool, fp8: bool, *more_flags: object) -> Iterator[Result]:
    config = {**(TINY_QWEN3 if tiny else QWEN3_30B_A3B), **(FP8_WEIGHTS if fp8 else {})}
    flags = ("--load-format", "dummy", "--device", "cuda", *more_flags)
    with (
        model_folder(config) as folder,
        serve(binary, folder, *flags, "--kv-cache-dtype", "fp8" if fp8 else "auto") as server,
    ):
        for load in TINY_LOADS if tiny else REAL_LOADS:
            yield measure(server, load, config["vocab_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--tiny", action="store_true", help="a toy model, for the host harness")
    parser.add_argument("--fp8", action="store_true", help="FP8 weights and cache, not bfloat16")
    parser.add_argument("--deterministic", action="store_true", help="serve with that flag")
    options = parser.parse_args()
    flags = ["--deterministic"] if options.deterministic else []
    for result in run(options.binary, options.tiny, options.fp8, *flags):
        print(
            f"{result.load.streams} streams at {result.load.context} tokens: "
            f"{result.tokens_per_second:.0f} tokens/s, "
            f"{result.distinct_experts:.1f} distinct experts a layer"
        )


if __name__ == "__main__":
    main()
