"""Libraries are tried in a process of their own, and take their share of a server's steps."""

import dataclasses
import json
import re
import statistics

import pytest
from gpu_checks.parity import MEDIAN_ERROR

from tests import tiny_models, tiny_recipes
from tests.gpu.harness import serve, start
from tests.gpu.test_serving import assert_close_to_transformers, scored_answer
from tests.packed_models import for_experts, write_packed
from tests.quantizers import PACKERS
from tests.serving.harness import in_parallel, random_tokens

WRONG, CRASH = "1", "4"
FAULT = "CONCLAVE_CUDA_HOST_FLASHINFER_FAULT"
LONG_STEPS = ("--max-num-batched-tokens", 320, "--kv-cache-tokens", 2048)
# The sizes of head that FlashInfer has kernels for.
HEADS = {
    "qwen3-moe": {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1},
    "gemma3-text": {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1},
    "deepseek-v3": {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
}


@pytest.fixture(autouse=True)
def hopper_with_no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_CAPABILITY", "90")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def build(case, folder, **changes):
    recipe = tiny_recipes.RECIPES[case]
    settings = recipe.settings | HEADS[case] | {"num_hidden_layers": 2} | changes
    return tiny_models.build_recipe(
        dataclasses.replace(recipe, settings=settings, saving={}), folder / case
    )


@pytest.mark.parametrize(
    ("case", "work", "ranks"), [("qwen3-moe", "GQA", 2), ("deepseek-v3", "MLA", 1)]
)
def test_chunked_prompts_are_close_to_transformers(conclave, tmp_path, case, work, ranks):
    model = build(case, tmp_path)
    server = serve(conclave, model, *LONG_STEPS, ranks=ranks)
    assert f"{work} prefills by FlashInfer" in server.program.log()
    assert ("GQA decode steps by FlashInfer" in server.program.log()) == (work == "GQA")
    found = in_parallel(lambda length: scored_answer(server, length), (3, 9, 630))
    assert_close_to_transformers(model, found)


@pytest.mark.parametrize(
    ("case", "work", "changes"),
    [
        ("qwen3-moe", "GQA", {}),
        (
            "deepseek-v3",
            "MLA",
            {"num_attention_heads": 33, "num_key_value_heads": 33, "kv_lora_rank": 512},
        ),
    ],
)
def test_an_fp8_cache_is_decoded_as_on_the_cpu(conclave, tmp_path, case, work, changes):
    model, flags = build(case, tmp_path, **changes), ("--kv-cache-dtype", "fp8")
    server = serve(conclave, model, *flags)
    log = server.program.log()
    assert f"FP8 {work} decode steps by FlashInfer" in log
    assert f"for {work} decode" not in log
    on_cpu = conclave.serve(model, *flags)
    for tokens, _, decoded in in_parallel(lambda length: scored_answer(server, length), (2, 19)):
        rows = on_cpu.complete(tokens, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"]
        errors = [
            abs(found - row[str(token)]["logprob"])
            for found, row, token in zip(decoded[::-1], rows[::-1], tokens[::-1], strict=False)
        ]
        assert statistics.median(errors) < MEDIAN_ERROR


@pytest.mark.parametrize(
    ("packer", "work", "ranks"),
    [(None, "bfloat16", 1), ("mxfp4", "MXFP4", 1), ("packed-4-asymmetric", "4-bit", 2)],
)
def test_experts_of_many_rows_go_to_cutlass(conclave, tmp_path, monkeypatch, packer, work, ranks):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    original = build("qwen3-moe", tmp_path, num_experts=2, num_experts_per_tok=2, **sizes)

    def make_blocks_unlike(weights):
        for name in filter(lambda name: "down_proj" in name, weights):
            weights[name][128:] /= 4

    choose = for_experts(PACKERS.get(packer))
    model, floats = write_packed(original, tmp_path, choose, edit=make_blocks_unlike)
    flags = ("--max-num-batched-tokens", 400, "--max-prefill-stall-ms", 0)
    server = serve(conclave, model, *flags, ranks=ranks)
    assert f"{work} experts by CUTLASS" in server.program.log()
    sound = scored_answer(server, 390)
    assert_close_to_transformers(floats, [sound])
    # It goes wrong after its trial, which shows that the library does the work.
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_CUTLASS_FAULT", WRONG)
    assert scored_answer(serve(conclave, model, *flags, ranks=ranks), 390)[1] != sound[1]


def test_a_verdict_is_remembered_and_not_needed_when_deterministic(conclave, tmp_path, monkeypatch):
    model = build("qwen3-moe", tmp_path)

    # The library cannot decode from this cache, and so has no part in the self-check.
    cache = ("--kv-cache-dtype", "fp8", "--block-size", 32)

    def logprobs_and_log(*flags):
        server = serve(conclave, model, *LONG_STEPS, *cache, *flags)
        choice = server.complete(random_tokens(300), max_tokens=1, logprobs=0)
        return choice["logprobs"]["token_logprobs"], server.program.log()

    sound, log = logprobs_and_log()
    assert "trying FlashInfer for GQA prefills" in log
    assert "GQA decode" not in log
    # It goes wrong after its trial, which shows that the library does the work.
    monkeypatch.setenv(FAULT, WRONG)
    wrong, log = logprobs_and_log()
    assert "trying" not in log
    assert wrong != pytest.approx(sound, abs=0.05)
    portable, log = logprobs_and_log("--deterministic")
    assert "FlashInfer" not in log
    assert portable == pytest.approx(sound, abs=0.05)


def test_page_tables_past_32_bits_are_not_given_to_the_library(conclave, tmp_path):
    model = build("qwen3-moe", tmp_path, max_position_embeddings=1 << 24)
    for sequences, is_used in ((255, True), (256, False)):
        log = serve(conclave, model, "--max-num-seqs", sequences).program.log()
        assert ("GQA decode steps by FlashInfer" in log) == is_used


def test_drafts_and_windows_are_close_to_transformers(conclave, tmp_path):
    model = build("gemma3-text", tmp_path)
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
    server = serve(conclave, model, "--speculative-config", drafts)
    assert "GQA decode steps by FlashInfer" in server.program.log()
    found = in_parallel(lambda length: scored_answer(server, length), (3, 17, 300))
    assert_close_to_transformers(model, found)
    assert server.metric("spec_decode_num_draft_tokens_total") > 0


def test_a_library_that_fails_the_self_check_after_its_trial_is_named(
    conclave, tmp_path, monkeypatch
):
    model = build("qwen3-moe", tmp_path)
    serve(conclave, model)
    monkeypatch.setenv(FAULT, WRONG)
    start(conclave, model).wait_for_log("A library took part; --deterministic uses none")


def test_a_crash_costs_a_warning_until_its_verdict_is_deleted(conclave, tmp_path, monkeypatch):
    model = build("qwen3-moe", tmp_path)
    monkeypatch.setenv(FAULT, CRASH)
    server = serve(conclave, model, *LONG_STEPS)
    assert "not FlashInfer: its trial crashed with SIGABRT" in server.program.log()
    assert len(server.complete(random_tokens(300), max_tokens=2)["token_ids"]) == 2

    monkeypatch.delenv(FAULT)
    log = serve(conclave, model).program.log()
    tmp_path.joinpath(re.search(r"SIGABRT \(delete (\S+) to try again\)", log)[1]).unlink()
    assert "GQA prefills by FlashInfer" in serve(conclave, model).program.log()
