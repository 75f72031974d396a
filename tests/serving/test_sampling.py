"""Each sampling option, against transformers' logits and logits processors."""

import pytest
import torch
from transformers.generation import logits_process

from tests import tiny_models
from tests.serving.harness import in_parallel, random_tokens, streamed_tokens

PROMPT = random_tokens(24)
END = tiny_models.SPECIAL_TOKENS.index(tiny_models.END_TOKEN)
DRAWS = 500

# In the order in which they apply.
WARPERS = {
    "temperature": logits_process.TemperatureLogitsWarper,
    "min_p": logits_process.MinPLogitsWarper,
    "top_k": logits_process.TopKLogitsWarper,
    "top_p": logits_process.TopPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 2.0, "min_p": 0.05, "top_k": 12, "top_p": 0.8},
    ],
    ids=str,
)
def test_draws_follow_the_warped_distribution(server, model, options):
    scores = tiny_models.reference_logprobs(model, PROMPT)[-1:]
    for name, warper in WARPERS.items():
        if name in options:
            scores = warper(options[name])(None, scores)
    expected = DRAWS * scores[0].softmax(-1)

    def draw(seed):
        return server.complete(PROMPT, max_tokens=1, seed=seed, **options)["token_ids"][0]

    counts = torch.bincount(torch.tensor(in_parallel(draw, range(DRAWS))), minlength=len(expected))
    assert counts[expected == 0].sum() == 0
    # Rare tokens are counted together. The seeds are fixed, so the outcome is too.
    common = expected >= 10
    assert common.sum() >= 2
    cells = [*zip(counts[common], expected[common], strict=True)]
    cells.append((counts[~common].sum(), expected[~common].sum()))
    for count, mean in cells:
        assert abs(count - mean) <= 4 * (mean * (1 - mean / DRAWS)).sqrt()


def edited(logits, output, options):
    """In vLLM's order: the bias, transformers' repetition penalty, and OpenAI's two penalties."""
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += max(-100, min(bias, 100))
    penalize = logits_process.RepetitionPenaltyLogitsProcessor(
        options.get("repetition_penalty", 1.0)
    )
    logits = penalize(torch.tensor([PROMPT + output]), logits[None])[0]
    counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=len(logits))
    logits -= options.get("frequency_penalty", 0) * counts
    logits -= options.get("presence_penalty", 0) * (counts > 0)
    return logits


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.4},
        {"repetition_penalty": 0.8},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.6},
        {"logit_bias": {7: 4.5, 200: 5, 31: -100}},
        {"logit_bias": {7: 12, 200: 9}, "repetition_penalty": 3.0},
        {"logit_bias": {7: 1000, 200: 150}},
        {"repetition_penalty": 1.2, "presence_penalty": -1, "frequency_penalty": 0.4},
    ],
    ids=str,
)
def test_greedy_tokens_follow_the_edited_logits(server, model, options):
    output = server.complete(PROMPT, max_tokens=80, **options)["token_ids"]
    assert output != server.complete(PROMPT, max_tokens=80)["token_ids"]
    rows = tiny_models.reference_logits(model, PROMPT + output)[len(PROMPT) - 1 :]
    for step, token in enumerate(output):
        logits = edited(rows[step], output[:step], options)
        assert logits[token] >= logits.max() - 1e-3


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(server, options):
    narrow = server.complete(PROMPT, **{"temperature": 1, **options})
    assert narrow["token_ids"] == server.complete(PROMPT)["token_ids"]


def test_only_a_seed_repeats_a_sample(server):
    def sample(seed):
        return tuple(server.complete(PROMPT, temperature=2, seed=seed)["token_ids"])

    assert sample(-(2**63)) == sample(-(2**63))
    assert len({sample(seed) for seed in (0, 1, 2**32, None, None, -1, -1)}) == 7


def test_top_logprobs_are_the_models_own_whatever_the_sampling(server, model):
    options = {"temperature": 3, "seed": 1, "presence_penalty": 2}
    choice = server.complete(PROMPT, logprobs=20, prompt_logprobs=3, **options)
    reference = tiny_models.reference_logprobs(model, PROMPT + choice["token_ids"])

    for row, scores in enumerate(choice["prompt_logprobs"][1:]):
        order = reference[row].argsort(descending=True).tolist()
        expected = {str(token): 1 + order.index(token) for token in [PROMPT[row + 1], *order[:3]]}
        assert {token: score["rank"] for token, score in scores.items()} == expected
    for step, token in enumerate(choice["token_ids"]):
        row = reference[len(PROMPT) - 1 + step]
        listed = [token, *row.topk(20).indices.tolist()]
        expected = {f"token_id:{token}": row[token].item() for token in listed}
        assert choice["logprobs"]["top_logprobs"][step] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("min_tokens", [0, 5])
def test_the_end_token_stops_the_output_once_it_has_min_tokens(server, min_tokens):
    choice = server.complete(PROMPT, logit_bias={END: 100}, ignore_eos=False, min_tokens=min_tokens)
    assert choice["token_ids"].index(END) == min_tokens == len(choice["token_ids"]) - 1
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)


def test_special_tokens_are_left_out_of_the_text_unless_asked_for(server):
    fields = {"logit_bias": {END: 100}, "max_tokens": 2}
    assert server.complete(PROMPT, **fields)["text"] == ""
    shown = server.complete(PROMPT, skip_special_tokens=False, **fields)
    assert shown["text"] == 2 * tiny_models.END_TOKEN


def test_a_stop_token_ends_the_output_and_is_left_out_of_the_text(server, tokenizer):
    tokens = server.complete(PROMPT)["token_ids"]
    stop = tokens[6]
    kept = tokens[: tokens.index(stop)]
    choice = server.complete(PROMPT, stop_token_ids=[stop])
    assert (choice["token_ids"], choice["stop_reason"]) == ([*kept, stop], stop)
    assert choice["text"] == tokenizer.decode(kept, skip_special_tokens=True)


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_text_whole_or_streamed(server, tokenizer, include):
    letters = {tokenizer.convert_tokens_to_ids(letter): 50 for letter in "abcdefgh"}
    fields = {"max_tokens": 40, "temperature": 3, "seed": 1, "logit_bias": letters}
    text = server.complete(PROMPT, **fields)["text"]
    stop = text[20:24]
    fields |= {"stop": ["never", stop], "include_stop_str_in_output": include}

    choice = server.complete(PROMPT, **fields)
    assert choice["text"] == text[: text.index(stop) + include * len(stop)]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert choice["usage"]["completion_tokens"] == text.index(stop) + len(stop)
    events = server.stream(PROMPT, **fields)
    assert "".join(event["choices"][0]["text"] for event in events) == choice["text"]


def test_broken_utf8_gives_the_tokenizers_text_whole_or_streamed(server, tokenizer):
    fields = {"max_tokens": 200, "temperature": 10, "seed": 1, "logprobs": 5}
    fields["return_tokens_as_token_ids"] = False
    choice = server.complete(PROMPT, **fields)
    assert "\ufffd" in choice["text"]
    assert choice["text"] == tokenizer.decode(choice["token_ids"], skip_special_tokens=True)
    events = list(server.stream(PROMPT, **fields))
    assert streamed_tokens(events) == choice["token_ids"]
    assert "".join(event["choices"][0]["text"] for event in events) == choice["text"]
