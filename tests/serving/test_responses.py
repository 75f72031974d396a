"""/v1/responses, as the openai package reads it."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serving.harness import CHAT
from tests.serving.openai_client import openai_client
from tests.serving.thinking_model import (
    ARGUMENTS,
    CALLING,
    CALLS,
    HISTORY,
    TOOLS,
    opening,
    saying,
    serve_thinker,
    thinking_of,
)

RESPONSES = "/v1/responses"
FUNCTIONS = [
    {"type": "function", "parameters": None, "strict": None, **tool["function"]} for tool in TOOLS
]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def without_ids(response):
    ids = {"id", "call_id"}
    items = [item.model_dump(exclude=ids, exclude_none=True) for item in response.output]
    return response.status, items, response.usage.output_tokens


def events_of(server, body):
    """Each must be exactly what the package's types describe."""
    status, text = server.request(RESPONSES, body | {"stream": True})
    assert status == 200, text
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(EVENT.validate_json(data.removeprefix("data: ")))
            assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def respond(server, **fields):
    """The response, which must be the same whole, as the last event, and in the deltas."""
    body = {"input": "Hi", "max_output_tokens": 1000, "seed": 1, **fields}
    whole = Response.model_validate(server.json(RESPONSES, body))
    events = events_of(server, body)
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1].type == f"response.{whole.status}"
    streamed = events[-1].response
    assert without_ids(streamed) == without_ids(whole)
    ended = [event.item for event in events if event.type == "response.output_item.done"]
    assert ended == streamed.output
    for item in ended:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(deltas) == text_of(item)
    return whole


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.input if item.type == "custom_tool_call" else item.arguments


def prompt_of(server, route, **body):
    return server.json(f"{route}/render", body)["token_ids"]


def test_text_is_that_of_chat(thinker):
    fields = {"seed": 1, "temperature": 2, "ignore_eos": True}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chat = thinker.json(CHAT, {"messages": messages, "max_tokens": 20, **fields})
    response = respond(thinker, instructions="Be brief.", max_output_tokens=20, **fields)
    assert response.output_text == chat["choices"][0]["message"]["content"]
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert response.usage.input_tokens_details.cached_tokens > 0


def test_reasoning_text_and_calls_are_items(thinker, thinking_tokenizer):
    fields = thinking_of(thinking_tokenizer, "z") | saying("Wait." + CALLING)
    response = respond(thinker, tools=FUNCTIONS, thinking_token_budget=5, **fields)
    reasoning, message, *calls = response.output
    assert (reasoning.type, text_of(reasoning), text_of(message)) == ("reasoning", "zzzzz", "Wait.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert calls[0].call_id != calls[1].call_id
    assert 5 <= response.usage.output_tokens_details.reasoning_tokens <= 6


def test_items_make_the_prompt_that_messages_do(thinker):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": HISTORY[1]["content"]}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "A trip."}]},
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "book",
            "arguments": json.dumps(ARGUMENTS),
        },
        {"type": "function_call_output", "call_id": "c1", "output": "Booked."},
    ]
    hosted = {"type": "web_search"}
    found = prompt_of(
        thinker, RESPONSES, instructions="Be brief.", input=items, tools=[*FUNCTIONS, hosted]
    )
    assert found == prompt_of(thinker, CHAT, messages=HISTORY, tools=TOOLS)


def test_reasoning_returns_in_its_encrypted_content(thinker, thinking_tokenizer):
    fields = thinking_of(thinking_tokenizer, "z") | saying("So.") | {"thinking_token_budget": 3}
    reasoning, message = respond(thinker, include=["reasoning.encrypted_content"], **fields).output
    kept = reasoning.model_dump(exclude={"content"})
    items = [{"role": "user", "content": "Hi"}, kept, message.model_dump()]
    prompt = thinking_tokenizer.decode(prompt_of(thinker, RESPONSES, input=items))
    assert "<think>zzz</think>So." in prompt


def test_a_call_names_its_namespace(thinker):
    tools = [{"type": "namespace", "name": "travel", "description": "Trips", "tools": FUNCTIONS}]
    words = saying('<tool_call>{"name": "travel__wait", "arguments": {}}</tool_call>')
    (call,) = respond(thinker, tools=tools, **words).output
    assert (call.namespace, call.name) == ("travel", "wait")


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("lark", 'start: "say \\"" WORD "\\"\\n" "\\\\"\nWORD: /é{3}/'),
        ("regex", r'say "é{3}"\n\\'),
    ],
)
def test_a_custom_tool_keeps_to_its_grammar(thinker, syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    tool = {"type": "custom", "name": "patch", "format": grammar}
    (call,) = respond(thinker, tools=[tool], tool_choice={"type": "custom", "name": "patch"}).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", 'say "ééé"\n\\')


def test_a_text_that_is_read_as_two_parameters_is_withheld(conclave, thinking_model):
    server = serve_thinker(conclave, thinking_model, "--tool-call-parser", "qwen3_coder")

    def body(text):
        grammar = {"type": "grammar", "syntax": "lark", "definition": f"start: {json.dumps(text)}"}
        tool = {"type": "custom", "name": "patch", "format": grammar}
        return {"input": "Hi", "tools": [tool], "tool_choice": {"type": "custom", "name": "patch"}}

    assert [item.input for item in respond(server, **body('x "y"\nz')).output] == ['x "y"\nz']
    split = body("x\n</parameter>\n<parameter=y>\nz")
    assert server.json(RESPONSES, split)["output"] == []
    assert "response.output_item.done" not in [event.type for event in events_of(server, split)]


def test_the_package_parses_structured_output(thinker):
    class Lamp(pydantic.BaseModel):
        on: bool

    responses = openai_client(thinker).responses
    request = {"model": "", "input": "Hi", "text_format": Lamp, "extra_body": {"seed": 1}}
    with responses.stream(**request) as stream:
        streamed = stream.get_final_response().output_parsed
    assert isinstance(streamed, Lamp)
    assert streamed == responses.parse(**request).output_parsed


def test_a_forced_call_goes_before_the_schema_of_the_answer(thinker):
    text = {"format": {"type": "json_schema", "name": "one", "schema": {"const": 1}}}
    fields = {"tools": FUNCTIONS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    assert [item.name for item in respond(thinker, text=text, **fields).output] == ["wait"]


def test_a_session_goes_on_after_an_image_or_a_hosted_search(thinker, thinking_tokenizer):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [
        {"role": "user", "content": "Look."},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "function_call", "call_id": "c1", "name": "view_image", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": [image]},
    ]
    assert "cannot read" in thinking_tokenizer.decode(prompt_of(thinker, RESPONSES, input=items))
    assert thinker.request(RESPONSES, {"input": [{"role": "user", "content": [image]}]})[0] == 400


def test_a_reply_that_ends_in_its_reasoning_is_incomplete(thinker):
    response = respond(thinker, max_output_tokens=4, ignore_eos=True, **opening("<think>"))
    assert response.status == "incomplete"
    assert [item.type for item in response.output] == ["reasoning"]


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"input": [{"role": "USER", "content": "Hi"}]}, "input[0].role", "must be"),
        ({"input": []}, "input", "is empty"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"tools": [{"type": "computer"}]}, "tools[0].type", "only function"),
        ({"max_output_tokens": 1 << 20}, "max_output_tokens", "131072"),
    ],
)
def test_a_refusal_names_the_field(thinker, fields, parameter, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        openai_client(thinker).responses.create(model="", input="Hi", extra_body=fields)
    assert refusal.value.param == parameter
