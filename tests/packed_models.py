"""Quantized copies of a checkpoint."""

import json
import shutil

from safetensors.torch import load_file, save_file


def write_packed(original, parent, choose, labels=None, edit=lambda tensors: None):
    """`choose` gives a module's packer, or None. Returns the packed folder, and one with the same
    values as floats."""
    weights = {k: v.clone() for k, v in load_file(original / "model.safetensors").items()}
    edit(weights)
    packed = {}
    for name, weight in sorted(weights.items()):
        module, ending = name.rsplit(".", 1)
        tensors = {ending: weight}
        if weight.dim() == 2 and (packer := choose(module)):
            tensors, weights[name] = packer(weight)
        packed |= {f"{module}.{suffix}": each for suffix, each in tensors.items()}

    folders = [shutil.copytree(original, parent / name) for name in ("packed", "floats")]
    for folder, tensors in zip(folders, (packed, weights), strict=True):
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((original / "config.json").read_text())
    (folders[0] / "config.json").write_text(json.dumps(config | {"quantization_config": labels}))
    return folders


def for_experts(packer):
    return lambda module: packer if ".experts." in module else None
