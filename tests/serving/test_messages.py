"""/v1/messages, as the anthropic package reads it."""

import json

import anthropic
import pytest

from tests.serving.harness import CHAT, QUESTION
from tests.serving.thinking_model import (
    ARGUMENTS,
    CALLING,
    CALLS,
    HISTORY,
    TOOLS,
    TRIP,
    saying,
    serve_thinker,
    thinking_of,
)

MESSAGES = "/v1/messages"
BOOK = {"name": "book", "description": "Go", "input_schema": TRIP}
WAIT = {"name": "wait", "input_schema": {"type": "object"}}
REQUEST = {"model": "", "messages": QUESTION, "max_tokens": 1000}


def client_of(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def summary(message):
    left_out = {"id", "parsed_output"}
    blocks = [block.model_dump(exclude=left_out, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def ask(server, **fields):
    """The message, which must be the same whole and streamed."""
    messages = client_of(server).messages
    request = REQUEST | {"extra_body": {"seed": 1, **fields}}
    whole = anthropic.types.Message.model_validate(messages.create(**request).to_dict())
    with messages.stream(**request) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def prompt_of(server, route=MESSAGES, **body):
    return server.json(f"{route}/render", {"max_tokens": 1, **body})["token_ids"]


def test_thinking_text_and_calls_are_blocks(thinker, thinking_tokenizer):
    fields = thinking_of(thinking_tokenizer, "z") | saying("Wait." + CALLING)
    thinking = {"type": "enabled", "budget_tokens": 5}
    message = ask(thinker, tools=[BOOK, WAIT], thinking=thinking, **fields)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("zzzzz", "Wait.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS


def test_omitted_thinking_returns_in_its_signature(thinker, thinking_tokenizer):
    thinking = {"type": "enabled", "budget_tokens": 3, "display": "omitted"}
    fields = thinking_of(thinking_tokenizer, "z") | saying("So.")
    content = ask(thinker, thinking=thinking, **fields).to_dict()["content"]
    assert content[0]["thinking"] == ""
    messages = [*QUESTION, {"role": "assistant", "content": content}, *QUESTION]
    prompt = thinking_tokenizer.decode(prompt_of(thinker, messages=messages))
    assert "<think>zzz</think>So." in prompt


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "one two", "end_turn", None),
        ({"stop_sequences": ["tw"]}, "one ", "stop_sequence", "tw"),
    ],
)
def test_a_message_says_why_it_ended(thinker, fields, text, reason, sequence):
    message = ask(thinker, **saying("one two"), **fields)
    assert summary(message)[:3] == ([{"type": "text", "text": text}], reason, sequence)


def test_a_call_that_is_cut_off_is_not_offered_to_be_run(thinker, thinking_tokenizer):
    start = '<tool_call>{"name": "book", "arguments": {"to": "'
    fields = saying(start + "x" * 200 + '"}}</tool_call>') | {"tools": [BOOK], "max_tokens": 70}
    message = client_of(thinker).messages.create(**REQUEST, extra_body=fields)
    assert message.stop_reason == "max_tokens"
    assert [block.type for block in message.content] == ["text"]


def test_a_named_tool_is_called(thinker):
    strict = BOOK | {"strict": True}
    (call,) = ask(
        thinker, tools=[strict, WAIT], tool_choice={"type": "tool", "name": "book"}
    ).content
    assert (call.name, list(call.input)) == ("book", ["to", "back"])


def test_blocks_make_the_prompt_that_chat_does(thinker):
    reply = [
        {"type": "thinking", "thinking": "A trip.", "signature": "theirs"},
        {"type": "tool_use", "id": "c1", "name": "book", "input": ARGUMENTS},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Booked."}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": reply},
        {"role": "user", "content": [result]},
    ]
    request = {"system": "Be brief.", "messages": messages, "tools": [BOOK]}
    expected = prompt_of(thinker, CHAT, messages=HISTORY, tools=TOOLS[:1])
    assert prompt_of(thinker, **request) == expected
    count = client_of(thinker).messages.count_tokens(model="", **request)
    assert count.input_tokens == len(expected)


def test_what_varies_between_turns_leaves_the_prefix_cached(thinker):
    def usage_with(nonce, **marks):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"},
            {"type": "text", "text": "Be very brief. " * 40, **marks},
        ]
        request = REQUEST | {"max_tokens": 1, "system": system, "metadata": {"user_id": nonce}}
        return client_of(thinker).messages.create(**request).usage

    first, second = usage_with("1a", cache_control={"type": "ephemeral"}), usage_with("2b7")
    total = first.input_tokens + first.cache_read_input_tokens
    assert second.input_tokens + second.cache_read_input_tokens == total
    assert second.input_tokens <= 16 < first.input_tokens


def after_a_call(*blocks):
    reply = [
        {"type": "thinking", "thinking": "A trip.", "signature": ""},
        {"type": "tool_use", "id": "c1", "name": "wait", "input": {}},
    ]
    return [*QUESTION, {"role": "assistant", "content": reply}, {"role": "user", "content": blocks}]


def result_of(content, **more):
    return {"type": "tool_result", "tool_use_id": "c1", "content": content, **more}


def test_a_failure_and_an_image_are_told_to_the_model(thinker, thinking_tokenizer):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    messages = after_a_call(result_of([image], is_error=True))
    prompt = thinking_tokenizer.decode(prompt_of(thinker, messages=messages))
    assert "The call failed.\n[An image or a file, which this model cannot read.]" in prompt


def test_reminders_do_not_end_a_tool_loop(conclave, model, tokenizer, real_files):
    template = real_files / "Qwen3.5-35B-A3B" / "chat_template.jinja"
    server = conclave.serve(model, "--chat-template", template)
    reminder = {"type": "text", "text": "<system-reminder>One</system-reminder>"}
    messages = [*after_a_call(result_of("Done."), reminder), {"role": "system", "content": "Two"}]
    system = [{"type": "text", "text": text} for text in ("Be brief.", "Be kind.")]
    prompt = tokenizer.decode(prompt_of(server, messages=messages, system=system))
    assert "Be brief.\nBe kind." in prompt
    assert "A trip." in prompt
    assert "Done.\n<system-reminder>One</system-reminder>\n\nTwo" in prompt


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages if m.role == 'system' %}[{{ m.content }}]{% endfor %}"
        "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}",
    ],
    ids=["run together", "moved"],
)
def test_a_late_system_message_keeps_its_place(conclave, model, tokenizer, template):
    server = conclave.serve(model, "--chat-template", template)
    messages = [{"role": "user", "content": "One"}, {"role": "system", "content": "Two"}]
    assert "One\n\nTwo" in tokenizer.decode(prompt_of(server, messages=messages))


def test_a_last_message_of_the_assistant_is_continued(thinker, thinking_tokenizer):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert thinking_tokenizer.decode(prompt_of(thinker, messages=messages)).endswith("It is")


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens is required"),
        ({"model": "other"}, 404, "not_found_error", "other"),
        ({"max_tokens": 1 << 20}, 400, "invalid_request_error", "exceed context limit"),
        ({"system": [{"type": "image"}]}, 400, "invalid_request_error", "system[0].type"),
        ({"tools": [{"type": "bash_20250124"}]}, 400, "invalid_request_error", "own tools"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_has_the_body_of_this_api(thinker, fields, status, kind, words, stream):
    found, text = thinker.request(MESSAGES, REQUEST | fields | {"stream": stream})
    body = json.loads(text)
    assert (found, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]


def test_the_key_guards_the_new_routes(conclave, thinking_model):
    server = serve_thinker(conclave, thinking_model, "--api-key", "secret")
    request = REQUEST | {"max_tokens": 1}
    assert client_of(server, "secret").messages.create(**request).usage.output_tokens == 1
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client_of(server, "wrong").messages.create(**request)
    assert refusal.value.body["error"]["type"] == "authentication_error"
    for route in (f"{MESSAGES}/count_tokens", f"{MESSAGES}/render", "/v1/responses"):
        assert server.request(route, request)[0] == 401
    assert server.metric("generation_tokens_total") == 1
