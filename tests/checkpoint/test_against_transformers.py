"""What the library reads from a checkpoint is what transformers builds from it."""

import collections
import gzip
import hashlib
import json
import math
import re
import shutil
import subprocess

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig

from tests import tiny_models, tiny_recipes
from tests.tiny_recipes import CASES, Recipe

FUSED = {"save_original_format": False}


def rope(model_type="llama", **parameters):
    return Recipe(model_type, "bfloat16", {"head_dim": 128, "rope_parameters": parameters})


def yarn(**parameters):
    defaults = {"rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 512}
    return rope(rope_type="yarn", **{**defaults, **parameters})


RECIPES = {
    **CASES,
    "mixtral-fused": Recipe("mixtral", "float16", CASES["mixtral"].settings, FUSED),
    "granite-fused": Recipe("granitemoe", "bfloat16", CASES["granite-moe"].settings, FUSED),
    "qwen2-moe-fused": Recipe("qwen2_moe", "bfloat16", CASES["qwen2-moe"].settings, FUSED),
    "olmoe-fused": Recipe("olmoe", "bfloat16", CASES["olmoe"].settings, FUSED),
    "ministral": Recipe("ministral", "bfloat16", CASES["mistral-layer-types"].settings),
    "sparse-step": Recipe(
        "qwen3_moe",
        "float32",
        {
            **tiny_recipes.QWEN3_MOE,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "use_sliding_window": True,
            "sliding_window": 9,
            "attention_bias": True,
        },
    ),
    "linear": rope(rope_type="linear", rope_theta=1e4, factor=3.0),
    "llama3": rope(
        rope_type="llama3",
        rope_theta=5e5,
        factor=32.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=1024,
    ),
    "yarn": yarn(),
    "yarn-mscale": yarn(mscale=0.7, mscale_all_dim=1.3, beta_fast=16, beta_slow=2),
    "yarn-exact-ramp": yarn(truncate=False, attention_factor=1.25),
    "yarn-null-truncate": yarn(truncate=None),
    "yarn-implied-factor": yarn(factor=None),
}


def describe(probe, folder, command="describe"):
    return json.loads(subprocess.check_output([probe, command, folder]))


def norm_names(layer):
    if hasattr(layer, "pre_feedforward_layernorm"):
        return {
            "attention_output": "post_attention",
            "mlp": "pre_feedforward",
            "mlp_output": "post_feedforward",
        }
    if hasattr(layer, "post_mlp_layernorm"):
        return {
            "attention_output": "post_self_attn",
            "mlp": "post_attention",
            "mlp_output": "post_mlp",
        }
    return {"mlp": "post_attention"}


def dense_weights(mlp):
    if hasattr(mlp, "gate_up_proj"):
        yield from zip(("gate", "up"), mlp.gate_up_proj.weight.chunk(2), strict=True)
    for name in ("gate", "up", "down"):
        if hasattr(mlp, f"{name}_proj"):
            yield name, getattr(mlp, f"{name}_proj").weight


def layer_weights(layer):
    attention, mlp = layer.self_attn, layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
    for ours, theirs in {"attention": "input", **norm_names(layer)}.items():
        yield f"{ours}_norm", getattr(layer, f"{theirs}_layernorm").weight
    for name in "qkvo":
        projection = getattr(attention, f"{name}_proj")
        yield name, projection.weight
        if projection.bias is not None:
            yield f"{name}_bias", projection.bias
        if hasattr(attention, f"{name}_norm"):
            yield f"{name}_norm", getattr(attention, f"{name}_norm").weight
    yield from dense_weights(getattr(mlp, "shared_experts", mlp))
    if hasattr(mlp, "shared_expert"):
        yield from dense_weights(mlp.shared_expert)
        yield "shared_gate", mlp.shared_expert_gate.weight
    if not hasattr(mlp, "experts"):
        return
    router = mlp.gate if hasattr(mlp, "gate") else mlp.router
    yield "router", router.weight
    if hasattr(router, "e_score_correction_bias"):
        # transformers widens it as it loads.
        yield "router_bias", router.e_score_correction_bias.to(router.weight.dtype)
    for expert, gate_up in enumerate(mlp.experts.gate_up_proj):
        yield from zip((f"gate.{expert}", f"up.{expert}"), gate_up.chunk(2), strict=True)
        yield f"down.{expert}", mlp.experts.down_proj[expert]


def weight_hashes(model):
    decoder = model.get_decoder()
    weights = {"embedding": decoder.embed_tokens.weight, "final_norm": decoder.norm.weight}
    if model.lm_head.weight is not weights["embedding"]:
        weights["head"] = model.lm_head.weight
    for number, layer in enumerate(decoder.layers):
        weights |= {f"{number}.{name}": weight for name, weight in layer_weights(layer)}
    return {
        name: hashlib.sha256(weight.detach().contiguous().view(torch.uint8).numpy()).hexdigest()
        for name, weight in weights.items()
    }


def check_settings(described, model):
    decoder = model.get_decoder()
    config = decoder.config
    rotary = type(decoder.rotary_emb)(config)
    embedding_scale = getattr(
        config, "embedding_multiplier", getattr(decoder.embed_tokens, "scalar_embed_scale", 1)
    )
    assert described["norm_epsilon"] == pytest.approx(config.rms_norm_eps)
    assert described["embedding_scale"] == pytest.approx(embedding_scale)
    assert described["residual_scale"] == pytest.approx(getattr(config, "residual_multiplier", 1))
    assert described["logit_scale"] == pytest.approx(1 / getattr(config, "logits_scaling", 1))
    assert described["max_positions"] == config.max_position_embeddings
    for ours, layer in zip(described["layers"], decoder.layers, strict=True):
        attention = layer.self_attn
        window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        if config.model_type == "qwen2_moe":
            # Its full layers have no such attribute, whatever the config's window.
            window = getattr(attention, "sliding_window", None)
        assert ours["window"] == (window or 0)
        assert ours["heads"] == config.num_attention_heads
        assert ours["kv_heads"] == config.num_key_value_heads
        assert ours["head_size"] == attention.head_dim
        assert ours["score_scale"] == pytest.approx(attention.scaling)
        kind = "" if hasattr(rotary, "inv_freq") else f"{attention.layer_type}_"
        assert ours["rope_scale"] == pytest.approx(getattr(rotary, f"{kind}attention_scaling"))
        # PyTorch's vectorised pow may be off by one unit in the last place, and ours is not.
        frequencies = pytest.approx(getattr(rotary, f"{kind}inv_freq").tolist(), rel=2**-22, abs=0)
        assert ours["inverse_frequencies"] == frequencies
        if "experts_per_token" in ours:
            assert ours["experts_per_token"] == config.num_experts_per_tok
            assert ours["renormalizes"] == getattr(config, "norm_topk_prob", True)
            assert ours["routed_scale"] == getattr(config, "routed_scaling_factor", 1)
            assert ours["groups"] == [getattr(config, key, 1) for key in ("n_group", "topk_group")]


@pytest.mark.parametrize("name", RECIPES)
def test_settings_and_weights_match(probe, tmp_path, name):
    tiny_models.build_recipe(RECIPES[name], tmp_path)
    loader = tiny_models.model_class(AutoConfig.from_pretrained(tmp_path))
    model = loader.from_pretrained(tmp_path, dtype="auto")
    described = describe(probe, tmp_path)
    assert described["warnings"] == []
    assert bool(described["notices"]) == bool(RECIPES[name].vision)
    assert all("vision" in notice for notice in described["notices"])
    assert described["weights"] == weight_hashes(model)
    check_settings(described, model)


@pytest.mark.parametrize(
    ("case", "architecture", "prefix"),
    [
        ("gemma3", "Gemma3ForCausalLM", "language_model.model."),
        ("gemma3-text", "Gemma3ForConditionalGeneration", "model."),
    ],
)
def test_an_architecture_that_the_prefix_contradicts_is_a_warning(
    probe, tmp_path, case, architecture, prefix
):
    file = tiny_models.build(case, tmp_path) / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "architectures": [architecture]}))
    (warning,) = describe(probe, tmp_path, "open")["warnings"]
    assert f"the tensors are {prefix}layers.*" in warning


def test_labels_of_two_families_that_both_fit_are_refused(probe, tmp_path):
    config = {"model_type": "glm4_moe", "num_hidden_layers": 2, "attention_bias": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_full_sized_config(probe, tmp_path)
    config |= {"architectures": ["Glm4vMoeForConditionalGeneration"], "vocab_size": 151552}
    (tmp_path / "config.json").write_text(json.dumps(config))
    refusal = subprocess.run([probe, "open", tmp_path], capture_output=True, text=True)
    assert "the tensors would suit either family" in refusal.stderr


@pytest.mark.parametrize(
    "label", [{"model_type": "ministral"}, {"architectures": ["MinistralForCausalLM"]}]
)
def test_mistrals_and_ministrals_labels_may_be_mixed(probe, tmp_path, label):
    config = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_full_sized_config(probe, tmp_path)
    unmixed = describe(probe, tmp_path, "open")
    (tmp_path / "config.json").write_text(json.dumps(config | label))
    assert describe(probe, tmp_path, "open") == unmixed


def empty_model(folder):
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return tiny_models.model_class(config).from_config(config)


def write_sparse_file(path, shapes):
    """The tensors take no room on disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def check_full_sized_config(probe, folder):
    model = empty_model(folder)
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    write_sparse_file(folder / "model.safetensors", shapes)
    described = describe(probe, folder, "open")
    assert not [line for line in described["warnings"] if "is not used" in line]
    check_settings(described, model)


@pytest.mark.parametrize("model_type", sorted({recipe.model_type for recipe in CASES.values()}))
def test_defaults_match(probe, tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    check_full_sized_config(probe, tmp_path)


LINEAR = {"rope_type": "linear", "factor": 8.0}
SPELLINGS = {
    "qwen3-window": {"model_type": "qwen3", "use_sliding_window": True, "num_hidden_layers": 30},
    "qwen3-moe-window": {"model_type": "qwen3_moe", "use_sliding_window": True},
    "qwen2-window": {"model_type": "qwen2", "use_sliding_window": True, "num_hidden_layers": 30},
    # Qwen2.5's base models have these.
    "qwen2-window-off": {
        "model_type": "qwen2",
        "use_sliding_window": False,
        "sliding_window": 32768,
        "max_window_layers": 2,
        "use_mrope": False,
        "tie_word_embeddings": True,
    },
    "qwen2-moe-window": {
        "model_type": "qwen2_moe",
        "use_sliding_window": True,
        "num_hidden_layers": 32,
    },
    "qwen2-moe-window-off": {"model_type": "qwen2_moe", "sliding_window": 0},
    "qwen2-moe-sparse": {"model_type": "qwen2_moe", "decoder_sparse_step": 2, "qkv_bias": False},
    "mistral-nulls": {"model_type": "mistral", "sliding_window": None, "head_dim": None},
    "mistral-with-a-key-of-qwen": {"model_type": "mistral", "max_window_layers": 3},
    "ministral-defaults": {"model_type": "ministral", "head_dim": 128},
    "olmoe-nulls": {"model_type": "olmoe", "clip_qkv": None, "rope_scaling": None},
    "gemma-version-4": {
        "model_type": "gemma3_text",
        "rope_theta": 2e5,
        "rope_local_base_freq": 3e3,
        "rope_scaling": LINEAR,
        "sliding_window_pattern": 3,
    },
    "gemma-both-versions": {
        "model_type": "gemma3_text",
        "rope_scaling": LINEAR,
        "rope_parameters": {
            "full_attention": {"rope_theta": 2e5},
            "sliding_attention": {"rope_theta": 3e3},
        },
    },
    "gemma-one-layer-type": {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": LINEAR},
    },
    "glm4v-flat-version-4": {
        "model_type": "glm4v",
        "vision_config": {},
        "rope_theta": 5e5,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "default", "mrope_section": [8, 12, 12]},
    },
    "glm4-partial-yarn": {
        "model_type": "glm4",
        "partial_rotary_factor": 0.25,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    },
    "glm4-moe-local-experts": {"model_type": "glm4_moe", "num_local_experts": 16},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_match(probe, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 6, **SPELLINGS[name]}))
    check_full_sized_config(probe, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 262144}),
        ("qwen2", "layer_types", ["full_attention", "chunked_attention"]),
        ("qwen2_moe", "shared_expert_intermediate_size", 0),
        ("mistral", "layer_types", ["full_attention", "chunked_attention"]),
        ("olmoe", "clip_qkv", 8.0),
        ("olmoe", "clip_qkv", 0.0),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(
    probe, tmp_path, model_type, key, value
):
    config = {"model_type": model_type, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_full_sized_config(probe, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    refusal = subprocess.run([probe, "open", tmp_path], capture_output=True, text=True)
    assert refusal.returncode == 1
    assert re.search(f"{key}: expected .* not implemented", refusal.stderr)


UNDERSTOOD = [
    "Mixtral-8x7B-v0.1",
    "Mixtral-8x22B-v0.1",
    "Qwen3-235B-A22B-NVFP4",
    "Qwen3-30B-A3B",
    "Qwen3-30B-A3B-FP8",
    "Qwen3-Coder-30B-A3B-Instruct",
    "Qwen3-Coder-480B-A35B-Instruct",
    "gemma-3-1b-it",
    "gemma-3-27b-it",
]


@pytest.mark.parametrize("name", UNDERSTOOD)
def test_published_configs_match(probe, real_files, tmp_path, name):
    shutil.copy(real_files / name / "config.json", tmp_path)
    check_full_sized_config(probe, tmp_path)


def test_other_published_families_are_refused_by_name(probe, real_files):
    # These have tests of their own, in tests/serving.
    known = (
        *UNDERSTOOD,
        "DeepSeek",
        "Kimi-K2",
        "GLM-4.7",
        "GLM-5",
        "MiniMax-M2",
        "Qwen3-Next",
        "Qwen3.",
        "gemma-4",
        "gpt-oss",
    )
    others = [
        file for file in real_files.glob("*/config.json") if not file.parent.name.startswith(known)
    ]
    assert others
    for file in others:
        refusal = subprocess.run([probe, "open", file.parent], capture_output=True, text=True)
        assert refusal.returncode == 1
        (architecture,) = json.loads(file.read_text())["architectures"]
        assert f'found ["{architecture}"]. That is not implemented' in refusal.stderr


def test_a_published_index_is_fully_accounted_for(probe, real_files, tmp_path):
    source = real_files / "Qwen3-Coder-30B-A3B-Instruct"
    for name in ("config.json", "generation_config.json"):
        shutil.copy(source / name, tmp_path)
    index = json.loads(gzip.decompress((source / "model.safetensors.index.json.gz").read_bytes()))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    known = {name: weight.shape for name, weight in empty_model(tmp_path).named_parameters()}
    shapes_by_file = collections.defaultdict(dict)
    for name, file in index["weight_map"].items():
        expert_shape = (2048, 768) if "down_proj" in name else (768, 2048)
        shapes_by_file[file][name] = known.get(name, expert_shape)
    for file, shapes in shapes_by_file.items():
        write_sparse_file(tmp_path / file, shapes)

    described = describe(probe, tmp_path, "open")
    assert described["notices"] == []
    assert described["bytes"] == index["metadata"]["total_size"]
    assert described["end_tokens"] == [151643, 151645]


@pytest.mark.parametrize("name", CASES)
def test_tiny_models_make_demanding_references(tmp_path, name):
    tiny_models.build(name, tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokens = tokenizer.encode(tiny_models.TRAINING_TEXT).ids
    logprobs = tiny_models.reference_logprobs(tmp_path, tokens)
    assert tokenizer.get_vocab_size() < logprobs.shape[1]
    assert logprobs.std(dim=1).min() > 1.5
    predictions = logprobs.argmax(dim=1)
    assert len(set(predictions.tolist())) > 30
    assert (predictions == torch.tensor(tokens)).float().mean() < 0.5
