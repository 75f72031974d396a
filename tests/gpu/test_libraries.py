"""Libraries are tried in a process of their own, and take a server's long prefills."""

import dataclasses
import re

import pytest

from tests import tiny_models
from tests.gpu.harness import serve
from tests.gpu.test_serving import assert_close_to_transformers, scored_answer
from tests.serving.harness import in_parallel, random_tokens

WRONG, CRASH = "1", "4"
FAULT = "CONCLAVE_CUDA_HOST_FLASHINFER_FAULT"
LONG_STEPS = ("--max-num-batched-tokens", 320, "--kv-cache-tokens", 2048)
# The sizes of head that FlashInfer has kernels for.
HEADS = {
    "qwen3-moe": {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1},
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


def build(case, folder):
    recipe = (tiny_models.CASES | tiny_models.DEEPSEEK_CASES)[case]
    settings = recipe.settings | HEADS[case] | {"num_hidden_layers": 2}
    return tiny_models.build_recipe(dataclasses.replace(recipe, settings=settings), folder / case)


@pytest.mark.parametrize(
    ("case", "work", "ranks"), [("qwen3-moe", "GQA", 2), ("deepseek-v3", "MLA", 1)]
)
def test_chunked_prompts_are_close_to_transformers(conclave, tmp_path, case, work, ranks):
    model = build(case, tmp_path)
    server = serve(conclave, model, *LONG_STEPS, ranks=ranks)
    assert f"{work} prefills by FlashInfer" in server.program.log()
    found = in_parallel(lambda length: scored_answer(server, length), (3, 9, 630))
    assert_close_to_transformers(model, found)


def test_a_verdict_is_remembered_and_not_needed_when_deterministic(conclave, tmp_path, monkeypatch):
    model = build("qwen3-moe", tmp_path)

    def logprobs_and_log(*flags):
        server = serve(conclave, model, *LONG_STEPS, *flags)
        choice = server.complete(random_tokens(300), max_tokens=1, logprobs=0)
        return choice["logprobs"]["token_logprobs"], server.program.log()

    sound, log = logprobs_and_log()
    assert "trying FlashInfer for GQA prefills" in log
    # It goes wrong after its trial, which shows that the library does the work.
    monkeypatch.setenv(FAULT, WRONG)
    wrong, log = logprobs_and_log()
    assert "trying" not in log
    assert wrong != pytest.approx(sound, abs=0.05)
    portable, log = logprobs_and_log("--deterministic")
    assert "FlashInfer" not in log
    assert portable == pytest.approx(sound, abs=0.05)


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
