"""Mistral's tool calls have no parser, and must not be left to one that would miss them."""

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


def test_only_a_forced_call_is_served(server):
    status, refusal = server.request("/v1/chat/completions", CHAT)
    assert status == 400
    assert "no parser for this model's calls" in json.loads(refusal)["error"]["message"]

    named = {"type": "function", "function": {"name": "lamp"}}
    (choice,) = server.json("/v1/chat/completions", CHAT | {"tool_choice": named})["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert call["function"]["name"] == "lamp"
    assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})
