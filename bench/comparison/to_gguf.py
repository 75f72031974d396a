"""Rewrites a seeded model as a GGUF file, in which every weight has the same value and width."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from dummy_models import Config
from numpy.typing import NDArray
from safetensors.numpy import load_file
from seeded_model import GROUP

ARCHITECTURE = gguf.MODEL_ARCH.QWEN3MOE


def q4_0_blocks(packed: NDArray[np.int32], scales: NDArray[np.float16]) -> NDArray[np.uint8]:
    """A block is its scale and 16 bytes. Byte i has codes i and i + 16, not 2i and 2i + 1."""
    halves = packed.view(np.uint64).reshape(*scales.shape, 2)
    first, second, low = halves[..., 0], halves[..., 1], np.uint64(0x0F0F0F0F0F0F0F0F)
    even, odd = first & low | (second & low) << 4, first >> 4 & low | second & ~low
    codes = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
    words = [scales.view(np.uint16)[..., None], codes.reshape(*scales.shape, GROUP // 4)]
    return np.concatenate(words, -1).view(np.uint8).reshape(len(scales), -1)


def _describe(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def _read_modules(folder: Path) -> dict[str, NDArray[Any]]:
    """Each module's weight as GGUF stores it. Bytes are Q4_0 blocks."""
    modules = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors = load_file(path)
        for name, tensor in tensors.items():
            module, _, suffix = name.rpartition(".")
            if suffix == "weight_packed":
                modules[module] = q4_0_blocks(tensor, tensors[f"{module}.weight_scale"])
            elif suffix == "weight":
                # llama.cpp multiplies only by float32 norms.
                modules[module] = tensor.astype(np.float32) if tensor.ndim == 1 else tensor
    return modules


def write_gguf(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    modules = _read_modules(folder)
    for first in [module for module in modules if ".experts.0." in module]:
        each = (first.replace("experts.0", f"experts.{n}") for n in range(config["num_experts"]))
        modules[first.replace("experts.0", "experts")] = np.stack(list(map(modules.pop, each)))

    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    _describe(writer, config)
    names = gguf.get_tensor_name_map(ARCHITECTURE, config["num_hidden_layers"])
    for module, weight in modules.items():
        kind = gguf.GGMLQuantizationType.Q4_0 if weight.dtype == np.uint8 else None
        writer.add_tensor(f"{names[module]}.weight", weight, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
