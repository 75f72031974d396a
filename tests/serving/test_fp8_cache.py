"""--kv-cache-dtype fp8, against transformers with its keys and values rounded in the same way."""

import json
import shutil

import pytest

from tests.serving.harness import in_parallel, random_tokens

FP8 = ("--kv-cache-dtype", "fp8")
PROMPT = random_tokens(60)
# Now and then a channel lies so near a tie that two float32 computations give it different codes,
# so only the median is held to what float32 allows.
MEDIAN_TOLERANCE = 2e-4
TOLERANCE = 0.1


def round_as_cached(heads):
    import torch

    fraction, exponent = torch.frexp(heads.abs().amax(-1, keepdim=True) / 448)
    scale = torch.ldexp((fraction * 256).ceil(), exponent - 8)
    return (heads / scale).to(torch.float8_e4m3fn).float() * scale


def reference(folder):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Float8Cache(DynamicCache):
        def update(self, keys, values, *others, **named):
            return super().update(round_as_cached(keys), round_as_cached(values), *others, **named)

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT]), past_key_values=Float8Cache()).logits[0]
    return logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()


def assert_equals_reference(server, folder):
    scores = server.complete(PROMPT, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"][1:]
    found = [each[str(token)]["logprob"] for token, each in zip(PROMPT[1:], scores, strict=True)]
    errors = sorted(abs(a - b) for a, b in zip(found, reference(folder), strict=True))
    assert errors[len(errors) // 2] < MEDIAN_TOLERANCE
    assert errors[-1] < TOLERANCE


@pytest.mark.parametrize("case", ["qwen3-moe", "gemma3-text"])
def test_it_equals_transformers_and_gives_the_same_bits_however_it_is_run(
    conclave, tiny_model, case
):
    alone = conclave.serve(tiny_model(case), *FP8, "--no-enable-prefix-caching")
    assert_equals_reference(alone, tiny_model(case))

    def answer(server, length):
        choice = server.complete(PROMPT[:length], max_tokens=40, temperature=1, seed=1, logprobs=0)
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    flags = ("--kv-cache-dtype", "fp8_e4m3", "--max-num-batched-tokens", 7, "--block-size", 32)
    crowded = conclave.serve(tiny_model(case), *flags, ranks=2)
    lengths = (60, 1, 40)
    expected = [answer(alone, length) for length in lengths]
    assert in_parallel(lambda length: answer(crowded, length), lengths) == expected
    assert answer(crowded, 60) == expected[0]
    assert crowded.metric("prefix_cache_hits_total") > 0


def test_stored_scales_are_set_aside_and_large_values_do_not_saturate(
    conclave, tiny_model, tmp_path
):
    import torch
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tiny_model("mixtral"), tmp_path / "model")
    tensors = load_file(tiny_model("mixtral") / "model.safetensors")
    # Values reach 2000 and more. A power of two leaves the model's answers as they were.
    attention = "model.layers.0.self_attn"
    tensors[f"{attention}.v_proj.weight"] *= 1024
    tensors[f"{attention}.o_proj.weight"] = tensors[f"{attention}.o_proj.weight"].float() / 1024
    spellings = (
        *("k_scale", "v_scale", "kv_scale", "attn.k_scale", "attn.v_scale"),
        *("k_proj.k_scale", "v_proj.v_scale", "k_proj.output_scale", "v_proj.output_scale"),
    )
    tensors |= {f"{attention}.{spelling}": torch.tensor(8.0) for spelling in spellings}
    save_file(tensors, folder / "model.safetensors")

    server = conclave.serve(folder, *FP8)
    assert_equals_reference(server, tiny_model("mixtral"))
    assert "the cache needs no calibration" in server.program.log()


def test_check_gives_the_bytes_that_the_server_uses(conclave, tiny_model):
    def checked(*flags):
        report = conclave.run("check", tiny_model("qwen3-moe"), "--json", *flags)
        rank = json.loads(report.stdout)["rank"]
        return rank["kv_cache_dtype"], rank["kv_bytes_per_token"]

    (rank,) = conclave.serve(tiny_model("qwen3-moe"), *FP8).ranks()
    assert checked(*FP8) == ("fp8", rank["kv_bytes_per_token"])
    assert rank["kv_bytes_per_token"] <= 0.6 * checked()[1]


@pytest.mark.parametrize(("model_type", "suits_fp8"), [("llama", True), ("qwen2", False)])
def test_is_advised_only_where_the_keys_suit_it(check, tmp_path, model_type, suits_fp8):
    # 12.6 GiB of weights, and 16 GiB for the context's 16-bit cache.
    sizes = {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 32768}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": model_type}))
    flags = (tmp_path, "--gpu", 28, "--gpu-memory-utilization", 0.95, "--max-model-len", "32K")
    advice = check(*flags)["devices"][0]["advice"]
    assert advice == (list(FP8) if suits_fp8 else ["--max-model-len", "auto"])
    assert any("may garble" in line for line in check(*flags, *FP8)["notices"]) != suits_fp8


def test_e5m2_is_refused_by_name(conclave, tiny_model):
    result = conclave.run("serve", tiny_model("qwen3-moe"), "--kv-cache-dtype", "fp8_e5m2")
    assert result.returncode == 2
    assert "fp8_e5m2 is not implemented" in result.stderr
