"""The kernels in a layer, and the arithmetic of MLA prefill.

tests/gpu/layer_probe.cc records the real layers' graph on an emulated Hopper, at the real widths
and with every library admitted. A kernel, a copy, a call of a library and a group of NCCL calls
each count as one. The count is the mean of the last 16 layers.

The arithmetic is the multiply-adds of the tensor cores and of the libraries' stand-ins, from
DeepSeek-V3's projected queries and latents to its attended values. The stand-in for FlashInfer has
no tiles, so what the real kernel wastes on the diagonal is left out.
"""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dummy_models import QWEN3_30B_A3B, V3, Config, model_folder

from gpu_counts.count import Count

GRAPH_SIZES = (1, 2, 4, 8, *range(16, 129, 16))


def observe(build: Path, *arguments: object) -> list[float]:
    printed = subprocess.check_output(
        [build / "tests/gpu/layer_probe", *map(str, arguments)],
        env=os.environ
        | {"CONCLAVE_CUDA_HOST_CAPABILITY": "90", "CONCLAVE_CUDA_HOST_MEMORY_MIB": "8192"},
        timeout=600,
    )
    return [float(line) for line in printed.split()]


def most_kernels(build: Path, config: Config, ranks: int, *sizes: int) -> float:
    with model_folder(config) as folder:
        return max(observe(build, folder, ranks, *sizes))


def counts(build: Path) -> Iterator[Count]:
    in_float8 = {**QWEN3_30B_A3B, "quantization_config": V3["quantization_config"]}
    yield Count(
        "Kernels in a layer of Qwen3-30B-A3B, in bfloat16 or FP8, for one row",
        max(most_kernels(build, config, 1, 1) for config in (QWEN3_30B_A3B, in_float8)),
        8,
    )
    yield Count(
        "Kernels in a layer of DeepSeek-V3 on 16 ranks, for up to 128 rows a rank",
        most_kernels(build, V3, 16, *GRAPH_SIZES),
        22,
    )
    yield Count("Arithmetic of MLA prefill, over the expanded form's", max(observe(build)), 1)
