"""Outputs that must match a grammar. The weights are random, so only the masks can make them."""

import json
import re
import shutil

import jsonschema
import pytest

from tests import prediction_blocks, tiny_models
from tests.serving.harness import (
    CHAT,
    COMPLETIONS,
    QUESTION,
    completion,
    in_parallel,
    streamed_tokens,
)
from tests.serving.test_recovery import Cluster
from tests.serving.test_speculation import ACCEPTED, DRAFTED, speculating

TRIP = {
    "type": "object",
    "properties": {
        "city": {"enum": ["oslo", "são paulo"]},
        "note": {"type": "string", "maxLength": 6},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "legs": {"type": "array", "items": {"$ref": "#/$defs/leg"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["city", "note", "code", "legs"],
    "additionalProperties": False,
    "$defs": {
        "leg": {
            "type": "object",
            "properties": {
                "days": {"type": "integer", "minimum": -3, "maximum": 40},
                "paid": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            },
            "required": ["days"],
        }
    },
}
ADDRESS = r"[a-z]{3,8}@(the|each)\.(com|é{2})"
SUMS = 'root ::= term ("+" term){1,3}\nterm ::= [0-9] | "(" [0-9] "*" [0-9] ")"'
SUM_TERM = r"(\d|\(\d\*\d\))"
LINKS = {f"a{index}": {"items": {"$ref": f"#/$defs/a{index + 1}"}} for index in range(4000)}
CHAIN = {"$ref": "#/$defs/a0", "$defs": {**LINKS, "a4000": {}}}


def constrained(seed, **constraint):
    return {
        "structured_outputs": constraint,
        "max_tokens": 1500,
        "temperature": 3,
        "seed": seed,
        "ignore_eos": False,
    }


def finished_texts(server, count=6, **constraint):
    choices = in_parallel(
        lambda seed: server.complete("a", **constrained(seed, **constraint)), range(count)
    )
    assert [choice["finish_reason"] for choice in choices] == ["stop"] * count
    return [choice["text"] for choice in choices]


def test_outputs_fit_a_schema(server):
    texts = finished_texts(server, 12, json=TRIP)
    for text in texts:
        jsonschema.validate(json.loads(text), TRIP)
    assert len(set(texts)) == len(texts)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": ADDRESS}, ADDRESS),
        ({"choice": ["the", "the room", 'a "b"\n']}, 'the|the room|a "b"\n'),
        ({"grammar": SUMS}, rf"{SUM_TERM}(\+{SUM_TERM}){{1,3}}"),
    ],
)
def test_outputs_match(server, constraint, pattern):
    texts = finished_texts(server, **constraint)
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []
    assert len(set(texts)) > 1


def test_whitespace_ends_even_if_the_model_wants_nothing_else(server, tokenizer):
    bias = {tokenizer.encode("\n")[0]: 100, tokenizer.encode("}")[0]: 50}
    choice = server.complete("a", **constrained(0, json_object=True), logit_bias=bias)
    assert choice["text"] == "{" + "\n" * 30 + "}"


def test_the_likeliest_allowed_token_is_drawn_and_keeps_its_own_logprob(server, model, tokenizer):
    prompt = [40, 41, 200]
    fields = {"structured_outputs": {"regex": "[0-9]"}, "max_tokens": 1, "logprobs": 0}
    choice = server.complete(prompt, **fields)
    reference = tiny_models.reference_logprobs(model, prompt)[-1]
    best = max(tokenizer.convert_tokens_to_ids(list("0123456789")), key=lambda t: reference[t])
    assert best != reference.argmax()
    assert choice["token_ids"] == [best]
    assert choice["logprobs"]["token_logprobs"] == [pytest.approx(reference[best].item(), abs=1e-3)]


def test_min_tokens_and_ignore_eos_hold_while_the_grammar_can_go_on(server, tokenizer):
    def length(**fields):
        eager = {**constrained(0, regex="[A-F]{1,9}"), "logit_bias": {tokenizer.eos_token_id: 100}}
        choice = server.complete("a", **{**eager, **fields})
        assert choice["finish_reason"] == "stop"
        return len(choice["text"])

    assert [length(), length(min_tokens=4), length(min_tokens=20)] == [1, 4, 9]
    assert length(ignore_eos=True) == 9


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"regex": "(a"}, "regular expression"),
        ({"grammar": "root ::= root"}, "allows no token"),
        ({"json": CHAIN}, "nested too deeply"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_the_clients_error(server, constraint, words):
    status, text = server.request(COMPLETIONS, completion("a", **constrained(0, **constraint)))
    assert status == 400
    assert words in json.loads(text)["error"]["message"]
    server.wait_until_idle()


def workload():
    constraints = [{"json": TRIP}, {"regex": "((the|each) ){20}"}, {"regex": ADDRESS}]
    return [
        {**constrained(seed, **constraints[seed % 3]), "max_tokens": 120, "logprobs": 1}
        for seed in range(8)
    ] + [{"max_tokens": 100}]


def answers(server):
    choices = in_parallel(lambda request: server.complete("a", **request), workload())
    return [(choice["token_ids"], choice["logprobs"]) for choice in choices]


@pytest.fixture(scope="module")
def baseline(new_launcher, tmp_path_factory):
    folder = prediction_blocks.build("glm4-moe", tmp_path_factory.mktemp("block"))
    with new_launcher() as launcher:
        return folder, answers(launcher.serve(folder))


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_speculation_and_preemption_change_no_output(conclave, baseline, method):
    folder, expected = baseline
    server = conclave.serve(folder, *speculating(method, 3), "--kv-cache-tokens", 160, ranks=2)
    assert answers(server) == expected
    assert 0 < server.metric(ACCEPTED) < server.metric(DRAFTED)
    assert server.metric("num_preemptions_total") > 0


def test_an_output_goes_on_within_its_grammar_after_its_rank_dies(conclave, model):
    cluster = Cluster(conclave, model, ranks=2)
    pattern = r"([a-z]{3}=[0-9]{2};){200}"
    request = constrained(3, regex=pattern)
    stream = cluster.server.stream("a", **request)
    events = [next(stream) for _ in range(3)]
    with cluster.held_still():
        cluster.worker(busy=True).process.kill()
    events += stream
    assert re.fullmatch(pattern, "".join(event["choices"][0]["text"] for event in events))
    assert streamed_tokens(events) == cluster.server.complete("a", **request)["token_ids"]


def test_a_strict_tool_is_enforced_though_no_call_is_forced(conclave, model, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.chat_template = "{{ tools | tojson }}" + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    server = conclave.serve(folder, "--tool-call-parser", "hermes")
    tools = [{"type": "function", "function": {"name": "go", "parameters": TRIP, "strict": True}}]
    body = {"messages": QUESTION, "tools": tools, "parallel_tool_calls": False, "max_tokens": 1500}

    def messages(calling):
        bias = {tokenizer.convert_tokens_to_ids("<tool_call>"): calling, tokenizer.eos_token_id: 50}
        reply = server.json(CHAT, {**body, "logit_bias": bias, "n": 4, "seed": 1, "temperature": 3})
        return [choice["message"] for choice in reply["choices"]]

    for message in messages(calling=100):
        (call,) = message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), TRIP)
    assert not any(message.get("tool_calls") for message in messages(calling=-100))
    status, text = server.request(CHAT, {**body, "structured_outputs": {"regex": "a"}})
    assert (status, "`strict`" in text) == (400, True)


def test_reasoning_is_free_and_the_answer_is_not(conclave, model, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template += "{% if opened %}<think>{% endif %}"
    tokenizer.save_pretrained(folder)
    begin, end = tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    server = conclave.serve(folder)

    def replies(opened, **fields):
        bias = {begin: -100 if opened else 12, end: 8, tokenizer.eos_token_id: -100}
        body = {**constrained(1, regex=ADDRESS), "messages": QUESTION, "n": 8, "logit_bias": bias}
        body.update(fields, chat_template_kwargs={"opened": opened})
        return [choice["message"] for choice in server.json(CHAT, body)["choices"]]

    def reasonings(messages):
        return [message.get("reasoning") for message in messages]

    for opened in (True, False):
        messages = replies(opened)
        assert any(reasonings(messages)), opened
        for message in messages:
            assert re.fullmatch(ADDRESS, message["content"])
    assert reasonings(replies(True, structured_outputs=None)) == reasonings(replies(True))
