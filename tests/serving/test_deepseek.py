"""DeepSeek's families through the server: their numbers, their names and V4's cache."""

import contextlib
import json
import re
import shutil
import statistics
from dataclasses import replace

import pytest

from bench.dummy_models import TINY_V4
from bench.hollow_checkpoint import write_hollow
from tests import tiny_models, tiny_recipes
from tests.serving.harness import COMPLETIONS, completion, in_parallel, random_tokens, wait_until
from tests.serving.test_numerics import answer, assert_equals_transformers


def edit_tensors(folder, edit):
    from safetensors.torch import load_file, save_file

    file = folder / "model.safetensors"
    tensors = edit(load_file(file))
    file.unlink()
    save_file(tensors, file, metadata={"format": "pt"})


@pytest.fixture
def v4(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("deepseek-v4"), tmp_path / "model")


@pytest.mark.parametrize("case", tiny_recipes.DEEPSEEK_CASES)
def test_log_probabilities_equal_those_of_transformers(conclave, tiny_model, case):
    folder = tiny_model(case)
    assert_equals_transformers(conclave, folder, ranks=2, original=folder, longest=245)


def test_the_names_and_settings_of_the_release_change_nothing(conclave, tiny_model, v4):
    def as_released(name):
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        return re.sub(r"\.attn\.norm\.", ".attn.kv_norm.", name).replace("hc_head.hc_", "hc_head_")

    edit_tensors(
        v4,
        lambda tensors: {
            as_released(name): each.int() if name.endswith("tid2eid") else each
            for name, each in tensors.items()
        },
    )
    config = {**tiny_models.COMMON_SETTINGS, **tiny_recipes.COMPRESSED, "model_type": "deepseek_v4"}
    config["rope_scaling"] = config.pop("rope_parameters")
    (v4 / "config.json").write_text(json.dumps(config))
    assert_equals_transformers(conclave, v4, ranks=1, original=tiny_model("deepseek-v4"))


@pytest.mark.parametrize("expert", [-1, 7, 2**32])
def test_a_table_may_name_only_experts_that_exist(conclave, v4, expert):
    def spoil(tensors):
        tensors["model.layers.0.ffn.gate.tid2eid"][330, 2] = expert
        return tensors

    edit_tensors(v4, spoil)
    program = conclave.start_serving(v4)
    assert program.exit_status() == 1
    assert f"gate.tid2eid: expected experts from 0 to 6, found {expert}" in program.log()


def test_a_missing_tensor_is_named_in_the_checkpoints_spelling(check, tiny_model, tmp_path):
    lost = "model.layers.1.self_attn.compressor.indexer.position_bias"
    folder = shutil.copytree(tiny_model("deepseek-v4-fused"), tmp_path / "model")
    edit_tensors(folder, lambda tensors: {name: tensors[name] for name in tensors if name != lost})
    (fault,) = check(folder)["faults"]
    assert fault.startswith(f"{lost}: expected a tensor of shape [2, 28], found none")


@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
def test_prefix_hits_chunks_and_preemption_change_no_bit(conclave, tiny_model, cache_type):
    requests = [
        {"prompt": random_tokens(270) + random_tokens(7 * index, seed=index), "max_tokens": 130}
        | {"temperature": 1, "seed": index, "logprobs": 1}
        for index in range(4)
    ]
    common = (tiny_model("deepseek-v4"), "--kv-cache-dtype", cache_type)
    alone = conclave.serve(*common, "--no-enable-prefix-caching")
    expected = [answer(alone, request) for request in requests]

    flags = ("--kv-cache-tokens", 768, "--max-model-len", 512, "--max-num-batched-tokens", 100)
    tight = conclave.serve(*common, *flags)
    assert in_parallel(lambda request: answer(tight, request), requests) == expected
    assert tight.metric("prefix_cache_hits_total") > 0
    assert tight.metric("num_preemptions_total") > 0
    tight.wait_until_idle()


def test_state_is_kept_at_the_last_boundary_and_where_prompts_part(conclave, tiny_model):
    server = conclave.serve(tiny_model("deepseek-v4"))

    def cached(seed):
        usage = server.complete(random_tokens(140) + random_tokens(290, seed), max_tokens=1)[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(seed) for seed in (1, 1, 2, 3)] == [0, 384, 0, 128]


def test_requests_wait_when_the_fixed_state_of_more_does_not_fit(conclave, check, tmp_path):
    """A request could fill a gibibyte of each layer's window. Hardly any of that is touched."""
    config = {**TINY_V4, "sliding_window": 2**16, "head_dim": 4096, "num_attention_heads": 1}
    flags = ("--load-format", "dummy", "--kv-cache-tokens", 2**16, "--max-num-batched-tokens", 64)

    def check_with(layers):
        sizes = {"num_hidden_layers": layers, "compress_ratios": [128] * layers}
        write_hollow(tmp_path, config | sizes, [])
        return check(tmp_path, *flags)

    report = check_with(1 + check_with(1)["devices"][-1]["usable_bytes"] // 2**34)
    server = conclave.serve(tmp_path, *flags)
    limit = int(server.program.wait_for_log(r"--max-num-seqs is lowered to (\d+)")[1])
    assert f"on cpu, --max-num-seqs is lowered to {limit}" in report["notices"]

    with contextlib.ExitStack() as requests:
        for _ in range(limit + 2):
            requests.enter_context(server.send(COMPLETIONS, completion([5], max_tokens=10_000)))
        gauges = ("num_requests_running", "num_requests_waiting")
        wait_until(lambda: sum(map(server.metric, gauges)) == limit + 2)
        so_far = server.metric("generation_tokens_total")
        wait_until(lambda: server.metric("generation_tokens_total") > so_far + 5 * limit)
        assert list(map(server.metric, gauges)) == [limit, 2]


@pytest.mark.parametrize("dense_layers", [1, 3])
def test_a_residual_may_exceed_the_range_of_float16(conclave, tmp_path, dense_layers):
    import torch
    from transformers import AutoModelForCausalLM

    recipe = tiny_recipes.DEEPSEEK_CASES["deepseek-v2"]
    layers = {"num_hidden_layers": dense_layers + 2, "first_k_dense_replace": dense_layers}
    settings = {**recipe.settings, **layers, "routed_scaling_factor": 16.0}
    folder = tiny_models.build_recipe(replace(recipe, settings=settings), tmp_path)
    edit_tensors(
        folder,
        lambda tensors: {
            name: 2e4 * each if "experts" in name and "down_proj" in name else each
            for name, each in tensors.items()
        },
    )
    prompt = random_tokens(60)
    reference = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    output = reference(torch.tensor([prompt]), output_hidden_states=True)
    assert output.hidden_states[-2].abs().max() > 1e5

    expected = output.logits[0].log_softmax(-1)
    scored = conclave.serve(folder).complete(prompt, max_tokens=1, prompt_logprobs=0)
    errors = [
        abs(scores[str(token)]["logprob"] - row[token].item())
        for token, scores, row in zip(
            prompt[1:], scored["prompt_logprobs"][1:], expected[:-1], strict=True
        )
    ]
    assert statistics.median(errors) < 0.01
