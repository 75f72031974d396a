"""Times whole decode steps of one rank of a DeepSeek V3 or V4-Flash group, alone on one card.

The worker's own step loop replays the layers, the head and sampling as CUDA graphs, with the
libraries that a worker would admit, and without drafts. The rank holds only its share of the
experts. Its peers have as many streams as it has, and their rows choose the experts in turn. The
weights, those rows and the KV cache's contents are made up.

The exchange's time is not in the result: the rank packs and unpacks rows, but nothing travels. Nor
is the wait for the busiest rank, which uneven routing would bring.
"""

import argparse
import json
import math
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dummy_models import TINY_V3, TINY_V4, V3, V4_FLASH, Config, model_folder
from server import DEFAULT_BINARY


@dataclass(frozen=True)
class Group:
    config: Config
    ranks: int


@dataclass(frozen=True)
class Load:
    streams: Sequence[int]  # on each rank, in turn
    context: int
    steps: int  # that are timed


@dataclass(frozen=True)
class Serving:
    cache_type: str = "fp8"
    deterministic: bool = False

    def __str__(self) -> str:
        return f"{self.cache_type} cache{', deterministic' if self.deterministic else ''}"


@dataclass(frozen=True)
class Result:
    streams: int
    step_seconds: float
    # That the rank's experts compute in a layer of a step, on average.
    assignments: float
    distinct_experts: float
    device: str  # with the libraries that were admitted


REAL_GROUPS = {"V3": Group(V3, 16), "V4-Flash": Group(V4_FLASH, 8)}
TINY_V4_FLASH = {
    **TINY_V4,
    **{key: V4_FLASH[key] for key in ("expert_dtype", "quantization_config")},
}
TINY_GROUPS = {"V3": Group(TINY_V3, 16), "V4-Flash": Group(TINY_V4_FLASH, 8)}
# With a bfloat16 cache, the whole of V3 leaves an H100 room for only about 32 streams.
REAL_LOAD = Load((1, 8, 32), context=5000, steps=32)
TINY_LOAD = Load((1, 3), context=140, steps=2)


def cut_down(group: Group, layers: int) -> Group:
    """Keeps so many layers of the usual kinds, and as small a share of the vocabulary.

    The head then has the same share of a step as in the whole model. V3 loses its dense layers, and
    V4 those with hashed routing or with only a window.
    """
    whole = group.config
    vocabulary = whole["vocab_size"] * layers / whole["num_hidden_layers"]
    cut = {**whole, "num_hidden_layers": layers, "vocab_size": 128 * math.ceil(vocabulary / 128)}
    if "compress_ratios" in whole:
        cut |= {"compress_ratios": [*([4, 128] * layers)[:layers], 0], "num_hash_layers": 0}
    else:
        cut |= {"first_k_dense_replace": 0}
    return Group(cut, group.ranks)


def run(kernel_bench: Path, group: Group, load: Load, serving: Serving) -> Iterator[Result]:
    with model_folder(group.config) as folder:
        kernels = "deterministic" if serving.deterministic else "libraries"
        command = [kernel_bench, "rank", folder, group.ranks, serving.cache_type, kernels]
        command += [load.context, load.steps, *load.streams]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as bench:
            assert bench.stdout is not None
            # A library may print too.
            yield from (Result(**json.loads(line)) for line in bench.stdout if line.startswith("{"))
    if bench.returncode != 0:
        raise RuntimeError(f"kernel_bench ended with status {bench.returncode}")


def describe(result: Result, timed: Group, whole: Group) -> str:
    """Keeps what was measured apart from what is scaled to the whole model."""

    def speed(seconds: float) -> str:
        return f"{seconds * 1e3:.2f} ms a step, {1 / seconds:.1f} tokens/s a stream"

    layers, all_layers = (group.config["num_hidden_layers"] for group in (timed, whole))
    text = speed(result.step_seconds)
    if layers != all_layers:
        text = (
            f"{result.step_seconds * 1e3:.2f} ms for {layers} layers; scaled to {all_layers}, "
            f"an estimated {speed(result.step_seconds * all_layers / layers)}"
        )
    return f"{text}, without the exchange; {result.distinct_experts:.1f} distinct experts a layer"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=REAL_GROUPS)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY.parent / "bench/kernel_bench")
    parser.add_argument("--tiny", action="store_true", help="a toy model, for the host harness")
    parser.add_argument("--layers", type=int, help="time only so many, and scale the result")
    parser.add_argument("--streams", type=int, nargs="+", help="on each rank")
    parser.add_argument("--context", type=int)
    parser.add_argument("--kv-cache-dtype", choices=("bfloat16", "fp8"), default="fp8")
    parser.add_argument("--deterministic", action="store_true", help="as the server's flag")
    options = parser.parse_args()
    whole = (TINY_GROUPS if options.tiny else REAL_GROUPS)[options.model]
    timed = cut_down(whole, options.layers) if options.layers else whole
    usual = TINY_LOAD if options.tiny else REAL_LOAD
    load = Load(options.streams or usual.streams, options.context or usual.context, usual.steps)
    serving = Serving(options.kv_cache_dtype, options.deterministic)
    for index, result in enumerate(run(options.binary, timed, load, serving)):
        if index == 0:
            print(f"1 of {whole.ranks} ranks at {load.context} tokens, {serving}: {result.device}")
        print(f"{result.streams} streams: {describe(result, timed, whole)}", flush=True)


if __name__ == "__main__":
    main()
