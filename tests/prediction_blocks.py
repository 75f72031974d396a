"""Tiny checkpoints with a multi-token prediction block, and transformers' drafts for them.

transformers saves no such block. So it writes a model with one more layer, which becomes the
block's.
"""

import dataclasses
import functools
import json
import shutil

from tests import tiny_models, tiny_recipes

CASES = ["glm4-moe", "deepseek-v3", "deepseek-v4"]
# Their layers are of other kinds, but their blocks work as those above do.
MORE_CASES = ["deepseek-v32", "glm5", "qwen3.5-moe"]
# Beside a checkpoint's folder: the model with the block's layer as its last.
WHOLE = "whole"


def build(case, parent):
    """Writes the checkpoint into a folder in `parent`, and returns that."""
    from safetensors.torch import load_file, save_file

    recipe = tiny_recipes.RECIPES[case]
    settings = {**tiny_models.COMMON_SETTINGS, **recipe.settings}
    layers = settings["num_hidden_layers"]
    settings["num_hidden_layers"] += 1
    for key, kind in {"layer_types": "full_attention", "indexer_types": "full"}.items():
        if key in settings:
            settings[key] = [*settings[key], kind]
    tiny_models.build_recipe(dataclasses.replace(recipe, settings=settings), parent / WHOLE)
    folder = shutil.copytree(parent / WHOLE, parent / "model")

    config = json.loads((folder / "config.json").read_text())
    lists = {key: types[:layers] for key, types in config.items() if key.endswith("_types")}
    config.update(lists, num_hidden_layers=layers, num_nextn_predict_layers=1)
    (folder / "config.json").write_text(json.dumps(config))
    layer = f"model.layers.{layers}."
    block = "mtp.0." if "hc_mult" in config else layer
    whole = load_file(parent / WHOLE / "model.safetensors")
    if _is_qwen(config):
        block = "mtp."
        whole = {name.replace("model.language_model.", "model."): whole[name] for name in whole}
    moved = block + "layers.0." if _is_qwen(config) else block
    tensors = {name.replace(layer, moved): weight for name, weight in whole.items()}
    tensors.update({block + name: weight for name, weight in _block_weights(config).items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _is_qwen(config):
    return config["model_type"].startswith("qwen")


def _block_weights(config):
    """What a block has beyond its layer."""
    import torch

    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(21))
    width, streams = config["hidden_size"], config.get("hc_mult")

    def matrix(rows, columns):
        return noise(rows, columns) / columns**0.5

    if _is_qwen(config):
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        weights = {f"{name}.weight": 0.25 * noise(width) for name in norms}
        return {**weights, "fc.weight": matrix(width, 2 * width)}
    norms = ("enorm", "hnorm", "norm" if streams else "shared_head.norm")
    weights = {f"{name}.weight": 1 + 0.25 * noise(width) for name in norms}
    if not streams:
        return {**weights, "eh_proj.weight": matrix(width, 2 * width)}
    return {
        **weights,
        "e_proj.weight": matrix(width, width),
        "h_proj.weight": matrix(width, width),
        "hc_head_fn": matrix(streams, streams * width),
        "hc_head_base": noise(streams),
        "hc_head_scale": 1 + 0.25 * noise(1),
    }


class _ConcatenatingBlock:
    """GLM-4.5's and V3's, which transformers has."""

    def __init__(self, model, whole, weights):
        from transformers.modeling_layers import MtpModel

        self._model = model
        self._drafter = MtpModel(model, 1).eval()
        (self._block,) = self._drafter.layers
        self._block.mtp_block = whole.model.layers[-1]
        for name, weight in weights.items():
            self._block.get_parameter(name.replace("shared_head.", "post_")).data = weight

    def states_of_model(self, tokens):
        return self._model.model(tokens, use_cache=False).last_hidden_state

    def run(self, tokens, states):
        """Returns its own states, and the logits."""
        import torch

        positions = 1 + torch.arange(tokens.shape[1])[None]
        outputs = _output_of(
            self._block,
            lambda: self._drafter(tokens, states, torch.ones_like(tokens), positions, None),
        )
        return outputs, self._model.lm_head(outputs)


class _StreamBlock:
    """V4's, which is put together from transformers' parts."""

    def __init__(self, model, whole, weights):
        self._model, self._whole, self._weights = model, whole, weights
        whole.model.norm.weight.data = weights["norm.weight"]
        for part in ("fn", "base", "scale"):
            whole.model.hc_head.get_parameter(f"hc_{part}").data = weights[f"hc_head_{part}"]

    def states_of_model(self, tokens):
        return _output_of(
            self._model.model.layers[-1], lambda: self._model.model(tokens, use_cache=False)
        )

    def _project(self, values, norm, matrix):
        from torch.nn.functional import linear, rms_norm

        epsilon = self._model.config.rms_norm_eps
        normed = rms_norm(values, values.shape[-1:], self._weights[f"{norm}.weight"], epsilon)
        return linear(normed, self._weights[f"{matrix}.weight"])

    def run(self, tokens, states):
        embedded = self._project(self._model.model.embed_tokens(tokens), "enorm", "e_proj")
        streams = self._project(states, "hnorm", "h_proj") + embedded[:, :, None]
        # The whole model gives the layer its positions and mask, but not its input.
        decoder = self._whole.model
        with decoder.layers[-1].register_forward_pre_hook(lambda *_: (streams,)):
            outputs = _output_of(decoder.layers[-1], lambda: decoder(tokens, use_cache=False))
        return outputs, self._model.lm_head(decoder.norm(decoder.hc_head(outputs)))


class _PlainBlock:
    """Qwen3.5's, V3.2's and GLM-5's, likewise."""

    def __init__(self, model, whole, weights):
        self._model, self._whole = model, whole
        # Qwen's norms add 1 to their weights.
        offset = int("fc.weight" in weights)
        token_norm, state_norm, whole.model.norm.weight.data, self._projection = weights.values()
        self._gains = [offset + token_norm, offset + state_norm]

    def states_of_model(self, tokens):
        return self._model.model(tokens, use_cache=False).last_hidden_state

    def run(self, tokens, states):
        import torch

        halves = zip([self._model.model.embed_tokens(tokens), states], self._gains, strict=True)
        epsilon, decoder = self._model.config.rms_norm_eps, self._whole.model
        normed = [torch.rms_norm(half, gains.shape, gains, epsilon) for half, gains in halves]
        inputs = torch.cat(normed, -1) @ self._projection.T
        with decoder.layers[-1].register_forward_pre_hook(lambda *_: (inputs,)):
            outputs = decoder(tokens, use_cache=False).last_hidden_state
        return outputs, self._model.lm_head(outputs)


def _output_of(module, call):
    outputs = []
    with module.register_forward_hook(lambda *arguments: outputs.append(arguments[-1])):
        call()
    return outputs[0]


class Reference:
    """A checkpoint's block in float32, computed from the start of the sequence on every call."""

    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        kind = _StreamBlock if "hc_mult" in config else _PlainBlock
        if config["model_type"] in ("glm4_moe", "deepseek_v3"):
            kind = _ConcatenatingBlock
        models = map(tiny_models.reference_model, (folder, folder.parent / WHOLE))
        self._block = kind(*models, _block_weights(config))

    def logprobs(self, known, drafts=()):
        """Row p is for token p + 2 of `known` and then `drafts`."""
        import torch

        tokens = torch.tensor([[*known, *drafts]])
        with torch.no_grad():
            states = self._block.states_of_model(tokens[:, : len(known) - 1])
            while True:
                outputs, logits = self._block.run(tokens[:, 1 : states.shape[1] + 1], states)
                if states.shape[1] == tokens.shape[1] - 1:
                    return logits[0].log_softmax(-1)
                states = torch.cat([states, outputs[:, -1:]], dim=1)
