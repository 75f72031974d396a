"""Equality with jinja2 on published chat templates."""

import itertools
import json

from tests.text.jinja_reference import compare

PARAMETERS = {
    "city": {"type": "string", "description": ' Where, e.g. "Zürich" or <東京> '},
    "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C", "nullable": True},
    "days": {"type": "integer", "minimum": 1, "maximum": 2**64 - 1, "default": 1},
    "hours": {"type": "array", "items": {"type": "number", "multipleOf": 0.5}},
    "anything": {"type": "array"},
    "either": {"oneOf": [{"type": "string", "description": "a name"}, {"type": "boolean"}]},
    "optional": {"type": ["string", "null"]},
    "place": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The forecast.\nIt's daily.",
            "parameters": {"type": "object", "properties": PARAMETERS, "required": ["city"]},
        },
    },
    {"type": "function", "function": {"name": "now", "description": "The time."}},
]
ARGUMENTS = {"city": "Zürich", "days": 2, "hours": [0.5, 12], "place": {"x": None}, "on": True}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(content, *arguments, **more):
    calls = [
        {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": each}}
        for each in arguments
    ]
    return say("assistant", content, tool_calls=calls, **more)


QUESTION = say("user", " Wie ist das Wetter? ☀️\n")
RESULT = say("tool", '{"sky": "klar"}', tool_call_id="call_1")
CONVERSATIONS = [
    [QUESTION],
    [say("system", "Be brief."), QUESTION, say("assistant", "Gut.\n"), say("user", "谢谢")],
    [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nGut."), QUESTION],
    [QUESTION, say("assistant", "Gut.", reasoning_content="\nHm.\n", thinking="Hm.")],
    [QUESTION, call("", ARGUMENTS, thinking="Ask."), RESULT, say("assistant", "Klar."), QUESTION],
    [QUESTION, call("One moment.", ARGUMENTS, {}), RESULT, RESULT],
    [QUESTION, call(None, json.dumps(ARGUMENTS)), RESULT],
    [say("user", [{"type": "text", "text": " Look "}, {"type": "image"}])],
    [QUESTION, QUESTION],
    [],
]
OPTIONS = [
    {"add_generation_prompt": False},
    {"enable_thinking": False, "reasoning_effort": "low", "builtin_tools": ["browser", "python"]},
    {"documents": [{"text": "A."}, {"text": "B."}], "controls": {"citations": True}},
]


def assert_same(probe, source, special_tokens):
    common = {"add_generation_prompt": True, "documents": None, **special_tokens}
    prompts = [
        compare(probe, source, common | options | {"messages": messages, "tools": tools})
        for messages, tools, options in itertools.product(CONVERSATIONS, [None, TOOLS], OPTIONS)
    ]
    # Each template refuses some of the conversations, which must not be all that is compared.
    assert prompts.count(None) <= len(prompts) * 2 / 3


def test_hub_templates(probe, hub_folder):
    config = json.loads((hub_folder / "tokenizer_config.json").read_text())
    special_tokens, sources = probe("settings", folder=str(hub_folder))
    source = sources["default"]
    assert source == config["chat_template"]
    assert special_tokens["eos_token"] == config["eos_token"]
    assert_same(probe, source, special_tokens)


def published_templates(folder):
    files = [*folder.glob("*/chat_template.jinja")]
    configs = [json.loads(file.read_text()) for file in folder.glob("*/tokenizer_config.json")]
    sources = {file.read_text() for file in files} | {c.get("chat_template") for c in configs}
    assert files
    return sorted(sources - {None})


def test_published_templates(probe, real_files):
    for source in published_templates(real_files):
        assert_same(probe, source, {"bos_token": "<s>", "eos_token": "</s>"})


def test_long_conversation_is_within_the_limits(probe, real_files):
    messages = [say("user", "é " * 700), say("assistant", "word " * 400)] * 1500
    for source in published_templates(real_files):
        assert len(compare(probe, source, {"messages": messages, "bos_token": ""})) > 5_000_000
