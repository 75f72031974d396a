"""A quantized checkpoint answers as transformers does with the same weights unpacked."""

import itertools
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import quantizers, tiny_models, tiny_recipes
from tests.packed_models import for_experts, write_packed
from tests.quantizers import PACKERS
from tests.serving.harness import SAMPLE_BYTES, random_tokens

# As in test_numerics.py.
TOLERANCE = 2e-4
EXPERTS = 32
RECIPE = tiny_recipes.Recipe(
    "qwen3_moe",
    "float32",
    {
        "vocab_size": 384,
        "hidden_size": 192,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "head_dim": 32,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 64,
    },
)
GATED_SHARED = tiny_recipes.Recipe(
    "qwen2_moe",
    "float32",
    {
        **RECIPE.settings,
        "num_experts": 7,
        "shared_expert_intermediate_size": 128,
    },
)


@pytest.fixture(scope="module")
def original(request, tmp_path_factory):
    recipe = getattr(request, "param", RECIPE)
    return tiny_models.build_recipe(recipe, tmp_path_factory.mktemp("original"))


@pytest.fixture
def quantize(original, tmp_path):
    return partial(write_packed, original, tmp_path)


def assert_same_answers(conclave, packed, floats, ranks=2):
    server = conclave.serve(packed, "--dtype", "float32", ranks=ranks)
    prompt = random_tokens(60)
    choice = server.complete(prompt, max_tokens=10, logprobs=0, prompt_logprobs=0)
    tokens = prompt + choice["token_ids"]
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    found = [scores[str(token)]["logprob"] for token, scores in scored]
    found += choice["logprobs"]["token_logprobs"]
    reference = tiny_models.reference_logprobs(floats, tokens)
    expected = [reference[row, token].item() for row, token in enumerate(tokens[1:])]
    assert found == pytest.approx(expected, abs=TOLERANCE)
    return server


@pytest.mark.parametrize("first", [0, 7])
def test_every_format_in_one_checkpoint(conclave, quantize, first):
    """The embedding, the router and the head are packed too, and gate and up differ."""
    packers = itertools.islice(itertools.cycle(PACKERS.values()), first, None)
    assert_same_answers(conclave, *quantize(lambda module: next(packers)), ranks=1 + first % 5)


def widened(case, **sizes):
    """The case's family, at sizes that every packer takes."""
    recipe = tiny_recipes.RECIPES[case]
    common = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 64}
    return replace(recipe, dtype="float32", settings=recipe.settings | common | sizes)


LINEAR_SIZES = {
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "shared_expert_intermediate_size": 64,
}
SPARSE_SIZES = {"q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32}
WIDE_GEMMA_4 = widened("gemma4-moe", head_dim=32, global_head_dim=64)


@pytest.mark.parametrize(
    "original",
    [
        widened("qwen3-next", **LINEAR_SIZES),
        widened("qwen3.8-flash-next", **LINEAR_SIZES),
        widened("glm5", **SPARSE_SIZES),
        WIDE_GEMMA_4,
    ],
    ids=lambda recipe: recipe.model_type,
    indirect=True,
)
def test_newer_layers_take_the_formats_of_their_releases(conclave, quantize):
    """Some of their projections are cut up or reordered at load."""
    names = ["fp8-deepseek", "packed-4-asymmetric", "nvfp4-modelopt", "fp8-channel", "mxfp4"]
    packers = itertools.cycle(PACKERS[name] for name in names)
    is_projection = re.compile(r"attn\..*(proj|wq_b|wk)|mlp\..*_proj").search
    assert_same_answers(conclave, *quantize(lambda module: is_projection(module) and next(packers)))


@pytest.mark.parametrize("original", [WIDE_GEMMA_4], ids=["gemma4"], indirect=True)
def test_stacked_experts_may_be_packed_under_their_own_names(conclave, quantize):
    packed, floats = quantize(lambda module: None)
    codes, values = (load_file(folder / "model.safetensors") for folder in (packed, floats))
    for name in [name for name in values if ".experts." in name]:
        parts, unpacked = zip(*map(PACKERS["packed-4"], codes.pop(name)), strict=True)
        values[name] = torch.stack(unpacked)
        for part in ("packed", "scale"):
            codes[f"{name}_{part}"] = torch.stack([each[f"weight_{part}"] for each in parts])
    for folder, tensors in ((packed, codes), (floats, values)):
        (folder / "model.safetensors").unlink()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_same_answers(conclave, packed, floats)


def test_activations_are_rounded_by_default_and_alike_on_any_ranks(conclave, quantize):
    packed, _ = quantize(for_experts(PACKERS["awq-gemm"]))
    prompt = random_tokens(60)

    def scores(*flags, ranks=1):
        server = conclave.serve(packed, "--kv-cache-dtype", "float32", *flags, ranks=ranks)
        rows = server.complete(prompt, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"]
        return [row[str(token)]["logprob"] for token, row in zip(prompt[1:], rows[1:], strict=True)]

    rounded, exact = scores(), scores("--dtype", "float32")
    assert rounded != exact
    # With one layer, rounding cannot change the routing. It errs by 1 in 254 of a block's largest.
    assert rounded == pytest.approx(exact, rel=1 / 127)
    assert scores(ranks=3) == rounded


def test_a_rank_reads_only_its_own_experts(conclave, quantize):
    packed, _ = quantize(for_experts(PACKERS["gptq-4-act-order"]))
    stored = load_file(packed / "model.safetensors")
    sizes = [each.nbytes for name, each in stored.items() if ".experts." in name]
    expert_bytes = sum(sizes)
    others = (expert_bytes + sum(min(size, SAMPLE_BYTES) for size in sizes)) * 3 / 4
    whole, *quarters = (
        rank
        for ranks in (1, 4)
        for rank in conclave.serve(packed, ranks=ranks).bytes_read_by_rank()
    )
    # The processes also read a few bytes from their sockets and from /proc.
    assert quarters == pytest.approx([whole - others] * 4, abs=expert_bytes / EXPERTS)


def test_a_quantized_router(conclave, quantize):
    labels = {"quant_method": "awq", "modules_to_not_convert": None}
    choose = lambda module: PACKERS["awq-gemm"] if ".layers." in module else None  # noqa: E731
    server = assert_same_answers(conclave, *quantize(choose, labels))
    assert "believed" not in server.program.log()


@pytest.mark.parametrize("original", [GATED_SHARED], ids=["qwen2-moe"], indirect=True)
@pytest.mark.parametrize(
    ("name", "method", "packs_gate"),
    [
        ("awq-gemm", "awq", False),
        ("gptq-4", "gptq", False),
        ("fp8-deepseek", "fp8", False),
        ("fp8-deepseek", "fp8", True),
        ("fp8-channel", "compressed-tensors", True),
        ("packed-4", "compressed-tensors", True),
        ("packed-4-asymmetric", "compressed-tensors", True),
        ("packed-8-channel", "compressed-tensors", True),
        ("nvfp4-modelopt", "modelopt", True),
        ("nf4-nested", "bitsandbytes", True),
    ],
)
def test_a_gate_of_one_row_may_be_packed_or_not(conclave, quantize, name, method, packs_gate):
    def choose(module):
        is_packed = packs_gate if module.endswith("expert_gate") else module.endswith("_proj")
        return PACKERS[name] if is_packed else None

    labels = {"quant_method": method} | (
        {"weight_block_size": [128, 128]} if method == "fp8" else {}
    )
    server = assert_same_answers(conclave, *quantize(choose, labels))
    assert "believed" not in server.program.log()


@pytest.mark.parametrize("original", [GATED_SHARED], ids=["qwen2-moe"], indirect=True)
def test_a_gate_of_one_row_has_unpacked_zero_points_if_the_others_do(conclave, quantize):
    """The gate's own have the same shape and type either way."""
    helpers = quantizers.library("compressed_tensors.compressors.pack_quantized.helpers")

    def pack(weight):
        tensors, expected = PACKERS["packed-4-asymmetric"](weight)
        zeros = helpers.unpack_from_int32(
            tensors["weight_zero_point"], 4, tensors["weight_scale"].shape, packed_dim=0
        )
        return {**tensors, "weight_zero_point": zeros.int()}, expected

    choose = lambda module: pack if module.endswith(("_proj", "expert_gate")) else None  # noqa: E731
    assert_same_answers(conclave, *quantize(choose))


@pytest.mark.parametrize("name", ["gptq-4-act-order", "packed-4-asymmetric", "fp8-deepseek"])
def test_experts_are_whole_on_any_number_of_ranks(conclave, quantize, name):
    """Their groups are shuffled, their zero points vary, or their blocks exceed a rank's share."""
    assert_same_answers(conclave, *quantize(for_experts(PACKERS[name])), ranks=3)


def test_up_keeps_its_own_global_scale(conclave, quantize):
    def enlarge_up(weights):
        for name, weight in weights.items():
            weight *= {"up_proj": 8, "down_proj": 1 / 8}.get(name.split(".")[-2], 1)

    choose = for_experts(quantizers.modelopt_nvfp4)
    assert_same_answers(conclave, *quantize(choose, edit=enlarge_up))


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16])
def test_block_scales_are_not_rounded_to_powers_of_two(conclave, quantize, scale_type):
    labels = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    choose = for_experts(partial(quantizers.fp8_blocks, scale_type=scale_type))
    assert_same_answers(conclave, *quantize(choose, labels))


def test_a_misspelt_exclusion_is_a_warning(conclave, quantize):
    def choose(module):
        return PACKERS["fp8-channel"] if module.endswith("_proj") and "q_" not in module else None

    labels = {"quant_method": "fp8", "ignored_layers": ["attn.qkv_proj"]}
    server = assert_same_answers(conclave, *quantize(choose, labels))
    assert "q_proj is stored as float32, though config.json does not" in server.program.log()


def test_a_scale_that_is_not_a_number_stops_the_start(conclave, quantize):
    packed, _ = quantize(for_experts(PACKERS["fp8-channel"]))
    tensors = load_file(packed / "model.safetensors")
    module = "model.layers.0.mlp.experts.20.down_proj"
    tensors[f"{module}.weight_scale"][5] = float("nan")
    save_file(tensors, packed / "edited")
    (packed / "edited").replace(packed / "model.safetensors")
    result = conclave.run("serve", packed, "--port", 0, "--grpc-port", 0, "--data-parallel-size", 2)
    assert (result.returncode, f"{module}: expected finite scales" in result.stderr) == (1, True)
