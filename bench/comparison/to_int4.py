"""Rounds a Granite MoE's attention and experts to the nearest of 4-bit integers, in groups."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from seeded_model import GROUP, Tensors, quantization_config

QUANTIZED = r".*(self_attn\..*_proj|put_linear)"


def round_to_int4(weight: NDArray[Any]) -> Tensors:
    """Symmetric, as compressed-tensors packs it. The scales keep the weight's type."""
    groups = weight.astype(np.float32).reshape(*weight.shape[:-1], -1, GROUP)
    scales = (np.abs(groups).max(-1) / 7.5).astype(weight.dtype)
    divisors = np.where(scales == 0, 1, scales.astype(np.float32))[..., None]
    codes = ((groups / divisors).round().clip(-8, 7) + 8).astype(np.uint8).reshape(weight.shape)
    return {
        "weight_packed": (codes[..., ::2] | codes[..., 1::2] << 4).view(np.int32),
        "weight_scale": scales,
        "weight_shape": np.array(weight.shape),
    }


def write_int4(source: Path, folder: Path) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors: Tensors = {}
    for path in source.glob("*.safetensors"):
        for name, weight in load_file(path).items():
            module = name.removesuffix(".weight")
            if re.fullmatch(QUANTIZED, module):
                tensors |= {
                    f"{module}.{part}": each for part, each in round_to_int4(weight).items()
                }
            else:
                tensors[name] = weight
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = quantization_config({QUANTIZED: "int4"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
