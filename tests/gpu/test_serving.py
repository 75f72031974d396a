"""Whole models through the CUDA back end, in the host harness. CTest runs these."""

import contextlib
import functools
import json
import math
import re
import shutil
import statistics

import psutil
import pytest

from tests import prediction_blocks, tiny_models
from tests.serving.harness import (
    ANY_PORTS,
    Launcher,
    Server,
    in_parallel,
    random_tokens,
    streamed_tokens,
)

# bfloat16 keeps 8 bits, so each rounded activation is off by up to 0.4%. These models' logits
# spread by 2.5, and rounding may flip a near-tie in routing, hence a median.
MEDIAN_ERROR = 0.05
EXACT_COUNTS = ("--max-padded-exchange-mib", 0)
SMALL = ("--kv-cache-tokens", 1024, "--max-num-batched-tokens", 64)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return functools.cache(lambda name: tiny_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def new_launcher(build_folder, tmp_path_factory):
    binary = build_folder / "tests/gpu/conclave_emulated"
    return lambda: contextlib.closing(Launcher(binary, tmp_path_factory.mktemp("logs")))


@pytest.fixture
def conclave(new_launcher):
    with new_launcher() as launcher:
        yield launcher


def start(conclave, model, *flags, ranks=1):
    return conclave.start("serve", model, *ANY_PORTS, "--data-parallel-size", ranks, *flags)


def serve(conclave, model, *flags, ranks=1):
    server = Server(start(conclave, model, *SMALL, *flags, ranks=ranks), patience=300)
    assert [rank["device"] for rank in server.ranks()] == ["cuda"] * ranks
    return server


def answers(server, together):
    def answer(length):
        fields = {"temperature": 1, "seed": length, "logprobs": 0, "prompt_logprobs": 0}
        prompt = random_tokens(length, seed=length)
        choice = server.complete(prompt, max_tokens=8, **fields)
        scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        logprobs = [scores[str(token)]["logprob"] for token, scores in scored]
        return prompt + choice["token_ids"], logprobs, choice["logprobs"]["token_logprobs"]

    lengths = (1, 3, 17, 140)
    return in_parallel(answer, lengths) if together else list(map(answer, lengths))


def assert_close_to_transformers(model, found):
    prompt_errors, decode_errors = [], []
    for tokens, prompt_logprobs, decode_logprobs in found:
        reference = tiny_models.reference_logprobs(model, tokens)
        errors = [
            abs(logprob - reference[row, tokens[row + 1]].item())
            for row, logprob in enumerate(prompt_logprobs + decode_logprobs)
        ]
        prompt_errors += errors[: len(prompt_logprobs)]
        decode_errors += errors[len(prompt_logprobs) :]
    assert all(map(math.isfinite, prompt_errors + decode_errors))
    assert statistics.median(prompt_errors) < MEDIAN_ERROR
    assert statistics.median(decode_errors) < MEDIAN_ERROR


@pytest.mark.parametrize(
    ("case", "ranks", "flags"),
    [
        ("qwen3-moe", 1, ()),
        ("qwen3-moe-aligned", 3, ("--max-num-batched-tokens", 256)),
        ("mixtral", 2, EXACT_COUNTS),
        ("llama", 1, ()),
        ("glm4-moe", 2, ()),
        ("gemma3-text", 1, ()),
        ("deepseek-v4-fused", 2, ()),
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
    "case", ["glm4-moe", pytest.param("deepseek-v3", marks=pytest.mark.full), "deepseek-v4"]
)
def test_drafts_change_no_deterministic_answer(conclave, tmp_path, case):
    model = prediction_blocks.build(case, tmp_path)
    config = json.dumps({"method": "mtp", "num_speculative_tokens": 3})
    drafting = serve(conclave, model, "--deterministic", "--speculative-config", config, ranks=2)
    plain = serve(conclave, model, "--deterministic", "--enforce-eager")
    # The same noise makes a random block agree with the model at times.
    request = {"prompt": random_tokens(21), "max_tokens": 24, "temperature": 5, "seed": 1}
    assert drafting.complete(**request, logprobs=0) == plain.complete(**request, logprobs=0)
    accepted = drafting.metric("spec_decode_num_accepted_tokens_total")
    assert 0 < accepted < drafting.metric("spec_decode_num_draft_tokens_total")


def test_masks_hold_beside_free_requests(conclave, tiny_model):
    server = serve(conclave, tiny_model("qwen3-moe"))
    patterns = ["[0-9]{4}", None, "[a-f]{2}-é", "(the|each) [A-Z]"]

    def text(pattern):
        constraint = pattern and {"regex": pattern}
        return server.complete("a", structured_outputs=constraint, max_tokens=8)["text"]

    for pattern, found in zip(patterns, in_parallel(text, patterns), strict=True):
        assert pattern is None or re.fullmatch(pattern, found)


def test_a_stream_outlives_a_rank(conclave, tiny_model, monkeypatch):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_DEVICES", "2")
    server = serve(conclave, tiny_model("qwen3-moe"), "--deterministic", ranks=2)
    request = {"prompt": random_tokens(5), "max_tokens": 40, "temperature": 1, "seed": 3}
    stream = server.stream(**request)
    events = [next(stream) for _ in range(4)]
    # The survivor is the one with the request, and is most likely waiting in a replayed exchange.
    (idle,) = (rank for rank in server.ranks() if rank["running_requests"] == 0)
    psutil.Process(idle["pid"]).kill()
    events += stream
    assert server.json("/cluster")["epoch"] > 1
    assert server.program.log().count("starting it again") == 1
    assert streamed_tokens(events) == server.complete(**request)["token_ids"]


def config_only(model, folder, **changes):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("model*"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return folder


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
    prompt = random_tokens(90)

    def score(server):
        rows = server.complete(prompt, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"][1:]
        return [row[str(token)]["logprob"] for token, row in zip(prompt[1:], rows, strict=True)]

    def error_and_log():
        server = serve(conclave, model, "--load-format", "dummy", "--max-num-batched-tokens", 128)
        errors = [abs(a - b) for a, b in zip(score(server), exact, strict=True)]
        return statistics.median(errors), server.program.log()

    exact = score(conclave.serve(model, "--load-format", "dummy", "--dtype", "float32"))
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_CAPABILITY", "90")
    float8_error, log = error_and_log()
    assert "FP8 dense layers by cuBLASLt, FP8 experts by CUTLASS" in log

    monkeypatch.setenv("CONCLAVE_CUDA_HOST_CUBLAS_FAULT", "2")
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_CUTLASS_FAULT", "1")
    bfloat16_error, log = error_and_log()
    assert "FP8 dense layers use the portable kernel" in log
    assert "FP8 experts use the portable kernel" in log
    # E4M3 keeps 4 bits to bfloat16's 8, so it errs up to 16 times as much.
    assert 2 * bfloat16_error < float8_error < 16 * bfloat16_error < 16 * MEDIAN_ERROR


def test_the_cache_takes_what_the_utilization_leaves(conclave, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_MEMORY_MIB", "256")
    model = config_only(tiny_model("qwen3-moe"), tmp_path / "m", max_position_embeddings=1 << 20)
    flags = ("--load-format", "dummy", "--max-num-batched-tokens", 64, "--max-num-seqs", 4)
    server = Server(start(conclave, model, *flags, "--gpu-memory-utilization", 0.5, ranks=2))
    for rank in server.ranks():
        # Each has half of half of the card, less a quarter for the runtime and 3 MiB for NCCL.
        assert 42 << 20 < rank["kv_cache_tokens"] * rank["kv_bytes_per_token"] < 45 << 20


def test_a_model_that_cannot_fit_is_refused_with_a_rank_count(conclave, tiny_model, tmp_path):
    # 2 layers of 64 experts, of 3 * 1024 * 2048 weights, take 1.5 GiB. A rank has 691 MiB.
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 2048, "num_local_experts": 64}
    model = config_only(tiny_model("qwen3-moe"), tmp_path / "m", **sizes)
    program = start(conclave, model, "--load-format", "dummy", *SMALL)
    assert program.exit_status() == 1
    assert "the weights take 1.51 GiB" in program.log()
    assert "a group of 3 ranks" in program.log()


def test_float32_is_refused(conclave, tiny_model):
    program = start(conclave, tiny_model("qwen3-moe"), "--dtype", "float32")
    assert program.exit_status() == 1
    assert "use --device cpu" in program.log()


def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_an_error(conclave, tiny_model, monkeypatch):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_DEVICES", "0")
    assert Server(start(conclave, tiny_model("qwen3-moe"))).ranks()[0]["device"] == "cpu"
    program = start(conclave, tiny_model("qwen3-moe"), "--device", "cuda")
    assert program.exit_status() == 1
    assert "--device cuda: " in program.log()
