"""Whole models through the CUDA back end, in the host harness. CTest runs these."""

import functools
import json
import re
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from gpu_checks.parity import MEDIAN_ERROR, ROUNDING_ALLOWANCE, Errors, distances, judge
from reference_models import logprobs_of

from tests import prediction_blocks
from tests.gpu.harness import config_only, serve
from tests.serving.harness import in_parallel, random_tokens, wait_until

EXACT_COUNTS = ("--max-padded-exchange-mib", 0)


def scored_answer(server, length):
    fields = {"temperature": 1, "seed": length, "logprobs": 0, "prompt_logprobs": 0}
    prompt = random_tokens(length, seed=length)
    choice = server.complete(prompt, max_tokens=8, **fields)
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    logprobs = [scores[str(token)]["logprob"] for token, scores in scored]
    return prompt + choice["token_ids"], logprobs, choice["logprobs"]["token_logprobs"]


def answers(server, together):
    answer = functools.partial(scored_answer, server)
    lengths = (1, 3, 17, 140)
    return in_parallel(answer, lengths) if together else list(map(answer, lengths))


def judge_against_transformers(model, found):
    sequences = []
    for tokens, prompt_logprobs, decode_logprobs in found:
        errors = distances(prompt_logprobs + decode_logprobs, logprobs_of(model, tokens))
        sequences.append(Errors(errors[: len(prompt_logprobs)], errors[len(prompt_logprobs) :]))
    return judge(sequences)


def assert_close_to_transformers(model, found):
    judgement = judge_against_transformers(model, found)
    assert judgement.passed, judgement


@pytest.mark.parametrize(
    ("case", "ranks", "flags"),
    [
        ("qwen3-moe", 1, ()),
        ("qwen3-moe-aligned", 3, ("--max-num-batched-tokens", 256)),
        ("mixtral", 2, EXACT_COUNTS),
        ("llama", 1, ()),
        ("glm4-moe", 2, ()),
        ("qwen2-moe", 2, ()),
        ("olmoe", 1, ()),
        ("gemma3-text", 1, ()),
        ("deepseek-v4-fused", 2, ()),
        ("qwen3.8-flash-next", 2, ()),
        ("glm5.3-flash", 1, ()),
        ("gpt-oss", 2, ()),
        ("gemma4-moe", 2, ()),
        pytest.param("minimax-m2", 2, EXACT_COUNTS, marks=pytest.mark.full),
        pytest.param("qwen3-next", 1, (), marks=pytest.mark.full),
        pytest.param("deepseek-v2", 1, (), marks=pytest.mark.full),
        pytest.param("glm4v", 1, (), marks=pytest.mark.full),
        pytest.param("glm4v-moe", 2, EXACT_COUNTS, marks=pytest.mark.full),
        pytest.param("granite-moe", 2, ("--enforce-eager",), marks=pytest.mark.full),
        pytest.param("qwen3-moe-fused-yarn", 2, (), marks=pytest.mark.full),
        pytest.param("qwen3", 1, (), marks=pytest.mark.full),
    ],
)
def test_log_probabilities_are_close_to_transformers(conclave, tiny_model, case, ranks, flags):
    server = serve(conclave, tiny_model(case), *flags, ranks=ranks)
    assert_close_to_transformers(tiny_model(case), answers(server, together=True))


@pytest.mark.parametrize(("case", "ranks"), [("deepseek-v4.1", 2), ("glm5", 1)])
def test_sparse_attention_errs_as_the_reference_does_in_bfloat16(conclave, tiny_model, case, ranks):
    """Rounding changes what a random indexer chooses, so these get the allowance of gpu-check."""
    model = tiny_model(case)
    found = answers(serve(conclave, model, ranks=ranks), together=True)
    rounded = []
    for tokens, scored, _ in found:
        logprobs = logprobs_of(model, tokens, in_bfloat16=True)
        rounded.append((tokens, logprobs[: len(scored)], logprobs[len(scored) :]))
    limit = ROUNDING_ALLOWANCE * judge_against_transformers(model, rounded).high
    judgement = replace(judge_against_transformers(model, found), high_limit=limit)
    assert judgement.passed, judgement


@pytest.fixture(scope="module")
def alone(new_launcher, tiny_model):
    """Deterministic answers to one request at a time, on one rank and with no graphs."""
    with new_launcher() as launcher:
        server = serve(
            launcher, tiny_model("qwen3-moe-aligned"), "--deterministic", "--enforce-eager"
        )
        found = answers(server, together=False)
    assert_close_to_transformers(tiny_model("qwen3-moe-aligned"), found)
    return found


@pytest.mark.parametrize(
    ("ranks", "flags"), [(3, ("--max-num-batched-tokens", 37)), (2, EXACT_COUNTS)]
)
def test_deterministic_answers_are_the_same_to_the_bit(conclave, tiny_model, alone, ranks, flags):
    server = serve(
        conclave, tiny_model("qwen3-moe-aligned"), "--deterministic", *flags, ranks=ranks
    )
    assert answers(server, together=True) == alone


def test_padding_does_not_move_a_gated_shared_experts_rows(conclave, tiny_model):
    model = tiny_model("qwen2-moe")
    unpadded = answers(serve(conclave, model, "--deterministic", "--enforce-eager"), together=False)
    assert answers(serve(conclave, model, "--deterministic", ranks=2), together=True) == unpadded


@pytest.mark.full
def test_an_fp8_cache_is_close_to_the_cpus_and_deterministic(conclave, tiny_model):
    model, flags = tiny_model("qwen3-moe-aligned"), ("--kv-cache-dtype", "fp8", "--deterministic")
    found = answers(serve(conclave, model, *flags, "--enforce-eager"), together=False)
    assert answers(serve(conclave, model, *flags, ranks=2), together=True) == found
    # The longest prompt. The outputs may part ways.
    on_gpu, on_cpu = found[-1][1], answers(conclave.serve(model, *flags), together=True)[-1][1]
    errors = [abs(a - b) for a, b in zip(on_gpu, on_cpu, strict=True)]
    assert statistics.median(errors) < MEDIAN_ERROR


@pytest.mark.parametrize(
    "case",
    [
        "glm4-moe",
        pytest.param("deepseek-v3", marks=pytest.mark.full),
        "deepseek-v4",
        "deepseek-v4.1",
        "qwen3.5-moe",
    ],
)
def test_drafts_change_no_deterministic_answer(conclave, tiny_model, tmp_path, case):
    model = tiny_model(case) if case == "deepseek-v4.1" else prediction_blocks.build(case, tmp_path)
    config = json.dumps({"method": "mtp", "num_speculative_tokens": 3})
    drafting = serve(conclave, model, "--deterministic", "--speculative-config", config, ranks=2)
    plain = serve(conclave, model, "--deterministic", "--enforce-eager")
    # The same noise makes a random block agree with the model at times.
    request = {"prompt": random_tokens(21), "max_tokens": 24, "temperature": 5, "seed": 1}
    assert drafting.complete(**request, logprobs=0) == plain.complete(**request, logprobs=0)
    accepted = drafting.metric("spec_decode_num_accepted_tokens_total")
    assert 0 < accepted < drafting.metric("spec_decode_num_draft_tokens_total")


def test_ranks_pin_one_copy_of_engrams_tables_which_ends_with_them(conclave, tiny_model):
    def attachments():
        """Of each segment of shared memory that a rank made."""
        _, *rows = (line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines())
        return [int(row[6]) for row in rows if int(row[4]) in pids]

    server = serve(conclave, tiny_model("deepseek-v4.1"), ranks=2)
    pids = [rank["pid"] for rank in server.ranks()]
    assert attachments() == [2, 2]
    server.program.kill()
    wait_until(lambda: attachments() == [])


def test_masks_hold_beside_free_requests(conclave, tiny_model):
    server = serve(conclave, tiny_model("qwen3-moe"))
    patterns = ["[0-9]{4}", None, "[a-f]{2}-é", "(the|each) [A-Z]"]

    def text(pattern):
        constraint = pattern and {"regex": pattern}
        return server.complete("a", structured_outputs=constraint, max_tokens=8)["text"]

    for pattern, found in zip(patterns, in_parallel(text, patterns), strict=True):
        assert pattern is None or re.fullmatch(pattern, found)


def test_hopper_serves_fp8_weights_by_the_libraries_that_pass(
    conclave, tiny_model, tmp_path, monkeypatch
):
    model = config_only(
        tiny_model("qwen3-moe"),
        tmp_path / "m",
        hidden_size=128,
        moe_intermediate_size=128,
        head_dim=128,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
    )
    # The libraries take over 128 rows, and over 64 for each expert.
    prompt = random_tokens(160)

    def score(server):
        rows = server.complete(prompt, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"][1:]
        return [row[str(token)]["logprob"] for token, row in zip(prompt[1:], rows, strict=True)]

    def error_and_log():
        server = serve(conclave, model, "--load-format", "dummy", "--max-num-batched-tokens", 256)
        errors = [abs(a - b) for a, b in zip(score(server), exact, strict=True)]
        return statistics.median(errors), server.program.log()

    exact = score(conclave.serve(model, "--load-format", "dummy", "--dtype", "float32"))
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_CAPABILITY", "90")
    float8_error, log = error_and_log()
    assert "FP8 dense layers by cuBLASLt, FP8 experts by CUTLASS" in log

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_CUBLAS_FAULT", "2")
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_CUTLASS_FAULT", "1")
    bfloat16_error, log = error_and_log()
    assert "FP8 dense layers use the portable kernel" in log
    assert "FP8 experts use the portable kernel" in log
    # E4M3 keeps 4 bits to bfloat16's 8, so it errs up to 16 times as much.
    assert 2 * bfloat16_error < float8_error < 16 * bfloat16_error < 16 * MEDIAN_ERROR


@pytest.mark.parametrize("case", ["qwen3-moe", "qwen3.5-moe"])
def test_pages_from_the_host_change_no_bit(conclave, tiny_model, case):
    flags = ("--deterministic", "--kv-offloading-size", 0.02, "--max-num-seqs", 1)
    server = serve(conclave, tiny_model(case), *flags, "--kv-cache-tokens", 320)
    prompts = [random_tokens(270, seed) for seed in (1, 2, 1)]
    cold, _, fetched = (server.complete(each, max_tokens=2, logprobs=0) for each in prompts)
    assert fetched["logprobs"] == cold["logprobs"]
    assert server.metric("external_prefix_cache_hits_total") > 128
