"""A template that shows Mistral's calls gets their parser without a flag."""

import json

import pytest

TEMPLATE = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for message in messages %}"
    "{% if message.tool_calls %}[TOOL_CALLS]{{ message.tool_calls | tojson }}"
    "{% else %}[INST]{{ message.content }}[/INST]{% endif %}"
    "{% endfor %}"
)
PARAMETERS = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
CHAT = {
    "messages": [{"role": "user", "content": "Hello"}],
    "tools": [{"type": "function", "function": {"name": "lamp", "parameters": PARAMETERS}}],
    "temperature": 0,
    "max_tokens": 200,
}


@pytest.fixture
def server(conclave, tiny_model, tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    return conclave.serve(tiny_model("mistral"), "--chat-template", tmp_path / "template.jinja")


def test_a_list_of_calls_is_read(server):
    calls = [{"name": "lamp", "arguments": {"on": on}} for on in (True, False)]
    words = {"structured_outputs": {"choice": [f"[TOOL_CALLS] {json.dumps(calls)}"]}}
    (choice,) = server.json("/v1/chat/completions", CHAT | words)["choices"]
    found = [call["function"] for call in choice["message"]["tool_calls"]]
    assert [each | {"arguments": json.loads(each["arguments"])} for each in found] == calls


def test_a_named_tool_is_called(server):
    named = {"type": "function", "function": {"name": "lamp"}}
    (choice,) = server.json("/v1/chat/completions", CHAT | {"tool_choice": named})["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert call["function"]["name"] == "lamp"
    assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})
