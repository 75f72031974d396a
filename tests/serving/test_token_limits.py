"""allowed_token_ids, bad_words and thinking_token_budget."""

import itertools
import json

import pytest

from tests.serving.harness import CHAT, COMPLETIONS, QUESTION, completion
from tests.serving.thinking_model import saying, serve_thinker, thinking_of


def message_of(server, **fields):
    reply = server.json(CHAT, {"messages": QUESTION, "max_tokens": 100, "seed": 1, **fields})
    return reply["choices"][0]["message"]


def test_allowed_tokens_act_as_a_bias_against_all_others(thinker):
    allowed = [40, 41, 200]
    fields = {"max_tokens": 40, "temperature": 4, "seed": 3}
    found = thinker.complete([5], allowed_token_ids=allowed, **fields)["token_ids"]
    biased = thinker.complete([5], logit_bias=dict.fromkeys(allowed, 100), **fields)
    assert found == biased["token_ids"]
    assert set(found) == set(allowed)


def test_a_bad_word_loses_only_its_last_token(thinker, thinking_tokenizer):
    word = thinking_tokenizer.encode("qz", add_special_tokens=False)

    def pairs(**fields):
        fields |= {"max_tokens": 200, "temperature": 50, "seed": 1, "allowed_token_ids": word[:2]}
        return set(itertools.pairwise(thinker.complete([5], **fields)["token_ids"]))

    assert pairs() == set(itertools.product(word, repeat=2))
    assert tuple(word) not in (left := pairs(bad_words=["qz"]))
    assert (word[0], word[0]) in left


@pytest.mark.parametrize("budget", [0, 1, 40])
def test_reasoning_ends_at_its_budget(thinker, thinking_tokenizer, budget):
    fields = thinking_of(thinking_tokenizer, "z") | saying("Paris.")
    message = message_of(thinker, thinking_token_budget=budget, **fields)
    assert (message.get("reasoning") or "", message["content"]) == ("z" * budget, "Paris.")


def test_the_operators_words_close_the_reasoning(conclave, thinking_model, thinking_tokenizer):
    config = {"reasoning_start_str": "<think>", "reasoning_end_str": " Enough.</think>"}
    server = serve_thinker(conclave, thinking_model, "--reasoning-config", json.dumps(config))
    fields = thinking_of(thinking_tokenizer, "z") | saying("Paris.")
    message = message_of(server, thinking_token_budget=2, **fields)
    assert (message["reasoning"], message["content"]) == ("zz Enough.", "Paris.")


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [1 << 20]},
        {"bad_words": [""]},
        {"bad_words": ["a"] * 1025},
        {"thinking_token_budget": -2},
    ],
    ids=["unknown-token", "empty-word", "many-words", "negative"],
)
def test_a_refusal_names_the_field(thinker, fields):
    status, text = thinker.request(COMPLETIONS, completion([5], **fields))
    assert (status, json.loads(text)["error"]["param"]) == (400, *fields)
