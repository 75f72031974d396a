"""Writes a quantized Qwen3-MoE with seeded random weights, whose tokens spread over all experts.

Codes are drawn directly, which takes seconds where quantizing floats would take minutes. Each
sublayer adds less to the residual than the embedding does. So a token's experts and its successor
depend mostly on that token, and greedy decoding does not collapse onto a few of either.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import ml_dtypes
import numpy as np
from dummy_models import TOKENIZER, Config
from numpy.typing import NDArray
from safetensors.numpy import save_file

GROUP = 32
FP8_BLOCK = 128
# Of a sublayer's last matrix. With more, what attention averages would pull all tokens one way.
OUTPUT_GAIN = 0.5

Tensors = dict[str, NDArray[Any]]
# From a generator, the rows, the columns and the weights' deviation to a module's tensors.
Format = Callable[[np.random.Generator, int, int, float], Tensors]

# Each maps a random byte to a byte of codes. The integers are offset by 8, and -8 becomes 0, since
# weights with a mean would add the same direction to every token.
_INT4_PAIRS = bytes((byte & 0x0F or 0x08) | (byte & 0xF0 or 0x80) for byte in range(256))
_NORMAL = np.array([NormalDist().inv_cdf((rank + 0.5) / 256) for rank in range(256)])
_INT4_DEVIATION, _FP4_DEVIATION, _FP8_DEVIATION = 4.2, 2.9, 128
_FP8_CODES = (_NORMAL * _FP8_DEVIATION).astype(ml_dtypes.float8_e4m3fn).tobytes()


def _codes(
    rng: np.random.Generator, rows: int, row_bytes: int, table: bytes | None
) -> NDArray[Any]:
    drawn = rng.bit_generator.random_raw(rows * row_bytes // 8).tobytes()
    return np.frombuffer(drawn.translate(table), np.uint8).reshape(rows, row_bytes)


def _scales(rng: np.random.Generator, shape: tuple[int, int], mean: float) -> NDArray[np.float32]:
    return (rng.random(shape, np.float32) + 0.5) * np.float32(mean)


def _float16(rng: np.random.Generator, rows: int, columns: int, deviation: float) -> Tensors:
    return {"weight": (_NORMAL * deviation).astype(np.float16)[_codes(rng, rows, columns, None)]}


def _int4(rng: np.random.Generator, rows: int, columns: int, deviation: float) -> Tensors:
    scales = _scales(rng, (rows, columns // GROUP), deviation / _INT4_DEVIATION)
    return {
        "weight_packed": _codes(rng, rows, columns // 2, _INT4_PAIRS).view(np.int32),
        "weight_scale": scales.astype(np.float16),
        "weight_shape": np.array([rows, columns]),
    }


def _fp8(rng: np.random.Generator, rows: int, columns: int, deviation: float) -> Tensors:
    blocks = (math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK))
    return {
        "weight": _codes(rng, rows, columns, _FP8_CODES).view(ml_dtypes.float8_e4m3fn),
        "weight_scale": _scales(rng, blocks, deviation / _FP8_DEVIATION),
    }


def _mxfp4(rng: np.random.Generator, rows: int, columns: int, deviation: float) -> Tensors:
    scales = _scales(rng, (rows, columns // GROUP), deviation / _FP4_DEVIATION)
    return {
        "weight_packed": _codes(rng, rows, columns // 2, None),
        "weight_scale": (np.log2(scales).round() + 127).astype(np.uint8),
    }


FORMATS: dict[str, Format] = {"float16": _float16, "int4": _int4, "fp8": _fp8, "mxfp4": _mxfp4}

_GROUPED = {"num_bits": 4, "strategy": "group", "group_size": GROUP}
_BLOCKED = {"num_bits": 8, "strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}
_LABELS = {
    "int4": {"format": "pack-quantized", "weights": {"type": "int", **_GROUPED}},
    "fp8": {"format": "float-quantized", "weights": {"type": "float", **_BLOCKED}},
    "mxfp4": {"format": "mxfp4-pack-quantized", "weights": {"type": "float", **_GROUPED}},
}


def quantization_config(formats: dict[str, str]) -> Config:
    """compressed-tensors' labels, from the format of the modules that match each pattern."""
    groups = {
        pattern: {**_LABELS[name], "targets": [f"re:{pattern}"]}
        for pattern, name in formats.items()
        if name in _LABELS
    }
    layouts = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": groups,
    }


@dataclass(frozen=True)
class SeededModel:
    """Attention is int4, and the embedding, routers and norms are float16."""

    config: Config
    experts: str = "int4"
    head: str = "float16"

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        weight_map: dict[str, str] = {}
        shards = self.config["num_hidden_layers"] + 1
        for shard in range(shards):
            rng = np.random.default_rng(shard)
            modules = self._layer(rng, shard - 1) if shard else self._outer(rng)
            tensors = {
                f"{module}.{suffix}": tensor
                for module, parts in modules.items()
                for suffix, tensor in parts.items()
            }
            file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
            save_file(tensors, folder / file)
            weight_map |= dict.fromkeys(tensors, file)
        labels = quantization_config(
            {r".*self_attn\..*_proj": "int4", r".*experts\..*": self.experts, "lm_head": self.head}
        )
        for name, contents in {
            "config.json": {**self.config, "dtype": "float16", "quantization_config": labels},
            "model.safetensors.index.json": {"weight_map": weight_map},
            "tokenizer.json": TOKENIZER,
        }.items():
            (folder / name).write_text(json.dumps(contents, indent=2))

    def _outer(self, rng: np.random.Generator) -> dict[str, Tensors]:
        vocabulary, hidden = self.config["vocab_size"], self.config["hidden_size"]
        return {
            "model.embed_tokens": _float16(rng, vocabulary, hidden, 1),
            "model.norm": _norm(hidden),
            "lm_head": FORMATS[self.head](rng, vocabulary, hidden, hidden**-0.5),
        }

    def _layer(self, rng: np.random.Generator, layer: int) -> dict[str, Tensors]:
        def matrix(name: str, rows: int, columns: int, gain: float = 1) -> Tensors:
            return FORMATS[name](rng, rows, columns, gain / math.sqrt(columns))

        config = self.config
        hidden, width = config["hidden_size"], config["moe_intermediate_size"]
        queries = config["num_attention_heads"] * config["head_dim"]
        keys = config["num_key_value_heads"] * config["head_dim"]
        modules = {
            "input_layernorm": _norm(hidden),
            "post_attention_layernorm": _norm(hidden),
            "self_attn.q_norm": _norm(config["head_dim"]),
            "self_attn.k_norm": _norm(config["head_dim"]),
            "self_attn.q_proj": matrix("int4", queries, hidden),
            "self_attn.k_proj": matrix("int4", keys, hidden),
            "self_attn.v_proj": matrix("int4", keys, hidden),
            "self_attn.o_proj": matrix("int4", hidden, queries, OUTPUT_GAIN),
            "mlp.gate": matrix("float16", config["num_experts"], hidden),
        }
        for expert in range(config["num_experts"]):
            modules |= {
                f"mlp.experts.{expert}.gate_proj": matrix(self.experts, width, hidden),
                f"mlp.experts.{expert}.up_proj": matrix(self.experts, width, hidden),
                f"mlp.experts.{expert}.down_proj": matrix(self.experts, hidden, width, OUTPUT_GAIN),
            }
        return {f"model.layers.{layer}.{name}": parts for name, parts in modules.items()}


def _norm(size: int) -> Tensors:
    return {"weight": np.ones(size, np.float16)}


def bytes_per_token(folder: Path) -> float:
    """The bytes of weights that decoding one token reads, by the headers of a Qwen3-MoE's files."""
    config = json.loads((folder / "config.json").read_text())
    total = 0.0
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name, entry in header.items():
            if not name.endswith(("__metadata__", "weight_shape")):
                start, end = entry["data_offsets"]
                total += (end - start) * _share_read(name, config)
    return total


def _share_read(tensor: str, config: Config) -> float:
    if ".experts." in tensor:
        return float(config["num_experts_per_tok"] / config["num_experts"])
    return float(1 / config["vocab_size"]) if ".embed_tokens." in tensor else 1
