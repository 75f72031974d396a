"""DeepSeek V4.1 through the server: its numbers, its cache formats, Engram and its chat."""

import json
import shutil
import statistics

import psutil
import pytest

from tests import deepseek_v41, tiny_models
from tests.serving.harness import QUESTION, random_tokens
from tests.serving.test_numerics import TOLERANCE, assert_equals_transformers

EXACT = ("--dtype", "float32")


@pytest.fixture
def v41(tiny_model):
    return tiny_model("deepseek-v4.1")


@pytest.mark.parametrize("case", deepseek_v41.CASES)
def test_log_probabilities_equal_those_of_the_reference(conclave, tiny_model, case):
    folder = tiny_model(case)
    assert_equals_transformers(conclave, folder, ranks=2, original=folder, longest=245)


@pytest.mark.parametrize("step_tokens", [1, 7, 64])
def test_skipping_the_late_layers_of_a_prompts_early_rows_is_exact(conclave, v41, step_tokens):
    server = conclave.serve(v41, *EXACT, "--max-num-batched-tokens", step_tokens, ranks=2)
    first = random_tokens(300)
    # The second resumes from the windows that the first saved.
    for prompt, is_hit in ((first, False), (first + random_tokens(90, seed=1), True)):
        choice = server.complete(prompt, max_tokens=5, logprobs=0)
        assert (choice["usage"]["prompt_tokens_details"]["cached_tokens"] > 0) == is_hit
        rows = tiny_models.reference_logprobs(v41, prompt + choice["token_ids"])[len(prompt) - 1 :]
        expected = [
            row[token].item() for row, token in zip(rows, choice["token_ids"], strict=False)
        ]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)


def test_a_page_that_a_snapshot_published_serves_an_earlier_snapshot(conclave, v41):
    """Each window starts in the middle of a page."""
    window = ("--hf-overrides", '{"sliding_window": 50}', "--block-size", 48)
    flags = (v41, *window, "--max-num-batched-tokens", 4)
    first = random_tokens(480 + 5)
    second, third = (first[:432] + random_tokens(5, seed) for seed in (1, 2))
    server, alone = conclave.serve(*flags), conclave.serve(*flags, "--no-enable-prefix-caching")
    *_, hit = (server.complete(each, max_tokens=2, logprobs=0) for each in (first, second, third))
    assert hit["usage"]["prompt_tokens_details"]["cached_tokens"] == 432
    assert hit["logprobs"] == alone.complete(third, max_tokens=2, logprobs=0)["logprobs"]


def test_the_fp8_cache_rounds_as_the_release_does(conclave, v41):
    """A value near a boundary may round either way, which moves all that follows it. So most of
    the prompts must agree, and they are just long enough that the indexers choose.
    """
    server = conclave.serve(v41, *EXACT, "--kv-cache-dtype", "fp8")

    def worst_error(seed, rounds_cache):
        prompt = random_tokens(24, seed)
        scored = server.complete(prompt, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"][1:]
        rows = deepseek_v41.load(v41, rounds_cache).run(prompt).logits.log_softmax(-1)
        return max(
            abs(scores[str(token)]["logprob"] - row[token].item())
            for token, scores, row in zip(prompt[1:], scored, rows, strict=False)
        )

    assert statistics.median(worst_error(seed, rounds_cache=True) for seed in range(15)) < TOLERANCE
    assert worst_error(0, rounds_cache=False) > 0.1


def test_ranks_share_the_pages_of_engrams_tables(conclave, v41):
    server = conclave.serve(v41, ranks=2)
    for rank in server.ranks():
        maps = psutil.Process(rank["pid"]).memory_maps()
        (tables,) = (each for each in maps if each.path == str(v41 / "model.safetensors"))
        assert tables.pss <= tables.rss / 2
        assert (tables.rss > 0, tables.anonymous) == (True, 0)


def test_a_tokenizer_that_is_not_engrams_is_refused(conclave, check, v41, tmp_path):
    folder = shutil.copytree(v41, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["engram_compressed_vocab_size"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    (fault,) = check(folder)["faults"]
    assert "Use the tokenizer that the model was released with" in fault
    program = conclave.start_serving(folder)
    assert (program.exit_status(), fault in program.log()) == (1, True)


@pytest.mark.parametrize("case", ["deepseek-v4.1", "deepseek-v32"])
def test_a_checkpoint_with_no_template_chats_in_its_built_in_encoding(
    conclave, tiny_model, tmp_path, case
):
    folder = shutil.copytree(
        tiny_model(case), tmp_path / "m", ignore=shutil.ignore_patterns("*.jinja")
    )
    server = conclave.serve(folder)
    tokens = server.json("/tokenize", {"messages": QUESTION})["tokens"]
    prompt = server.json("/detokenize", {"tokens": tokens})["prompt"]
    assert f"<｜User｜>{QUESTION[0]['content']}<｜Assistant｜>" in prompt
