"""Servers with the markers of gpt-oss, Kimi, MiniMax and Gemma 4, as special tokens.

A bias chooses among what a grammar allows, and a constraint puts words in the model's mouth."""

import copy
import json
import shutil

import jsonschema
import pytest

from tests.serving.harness import CHAT, QUESTION
from tests.serving.test_chat_api import ask, prompt_of, summary
from tests.serving.test_chat_shapes import call, say
from tests.serving.thinking_model import ARGUMENTS, TOOLS, TRIP, saying

HARMONY = """
{{- "Reasoning: " + reasoning_effort if reasoning_effort }}
{%- for t in tools or [] %}{{ "// " + t.function.description }} {{ t | tojson }}{% endfor %}
{%- for m in messages %}<|start|>{{ m.role }}<|message|>
{%- if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}
{%- if m.tool_calls %}<|channel|>{{ m.tool_calls[0].function | tojson }}{% endif %}<|end|>
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
KIMI = """
{{- tools_ts_str or tools | tojson if tools }}
{%- for m in messages %}[{{ m.tool_call_id or m.role }}]{{ m.content }}
{%- for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>
{{- c.function.arguments | tojson }}{% endfor %}{% endfor %}<think></think>"""
EACH = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
# Each has a template, the special tokens, and those of them that end a reply.
DIALECTS = {
    "harmony": (HARMONY, "<|start|> <|channel|> <|message|> <|end|>", "<|return|> <|call|>"),
    "kimi": (
        KIMI,
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|>"
        " <|tool_call_end|> <|tool_calls_section_end|>",
        "",
    ),
    "minimax": (
        '{# <minimax:tool_call><invoke name=" #}' + EACH,
        "<minimax:tool_call> </minimax:tool_call>",
        "",
    ),
    "gemma4": (
        "{# <|tool_call><tool_call|> <channel|> #}" + EACH,
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        "<|tool_response>",
    ),
}
TWO_CALLS = [
    say("assistant", "Wait.", reasoning="R", tool_calls=[call("f", '{"a": 1}'), call("g", "")]),
    say("tool", "G", tool_call_id="g"),
    say("tool", "F", tool_call_id="f"),
]


@pytest.fixture(scope="module")
def serve(new_launcher, model, tokenizer, tmp_path_factory):
    """Gives a dialect's server, which has no flag that names a parser, and its tokenizer."""
    started = {}

    def start(name):
        if name not in started:
            template, markers, ends = DIALECTS[name]
            folder = shutil.copytree(model, tmp_path_factory.mktemp(name) / "model")
            extended = copy.deepcopy(tokenizer)
            extended.add_tokens([*markers.split(), *ends.split()], special_tokens=True)
            extended.chat_template = template
            extended.save_pretrained(folder)
            started[name] = launcher.serve(folder), extended
        return started[name]

    with new_launcher() as launcher:
        yield start


def favouring(tokenizer, tokens):
    """Each token has a greater bias than the next."""
    ids = tokenizer.convert_tokens_to_ids(tokens.split())
    return {"logit_bias": {token: 100 - 15 * place for place, token in enumerate(ids)}}


@pytest.mark.parametrize("name", DIALECTS)
def test_a_call_can_be_forced(serve, name):
    server, tokenizer = serve(name)
    # Without a bias, reasoning would not end.
    markers = "<|end|> <|start|> <|channel|>" if name == "harmony" else DIALECTS[name][1]
    fields = {"tools": TOOLS, **favouring(tokenizer, markers)}
    named = {"type": "function", "function": {"name": "book"}}
    _, content, calls, reason = summary(ask(server, tool_choice=named, **fields))
    ((tool, arguments),) = calls
    assert (content, tool, reason) == ("", "book", "stop")
    jsonschema.validate(arguments, TRIP)
    choice = ask(server, tool_choice="required", parallel_tool_calls=False, **fields)
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


@pytest.mark.parametrize("name", ["harmony", "gemma4"])
def test_the_dialects_end_tokens_need_no_config(serve, name):
    server, tokenizer = serve(name)
    for token in DIALECTS[name][2].split():
        body = {"messages": QUESTION, "max_tokens": 5, **favouring(tokenizer, token)}
        assert server.json(CHAT, body)["usage"]["completion_tokens"] == 1


def test_harmonys_constraint_begins_inside_the_final_message(serve):
    server, tokenizer = serve("harmony")
    fields = favouring(tokenizer, "<|end|> <|start|> <|channel|> <|message|> a")
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "oslo"}}}
    body = {"messages": QUESTION, "response_format": schema, "return_token_ids": True, **fields}
    (choice,) = server.json(CHAT, body)["choices"]
    assert choice["message"]["content"] == '"oslo"'
    assert tokenizer.decode(choice["token_ids"]).startswith(
        '<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>"'
    )
    continued = [*QUESTION, say("assistant", "It is")]
    choice = ask(server, continued, continue_final_message=True, **saying(" Paris"))
    assert summary(choice) == ("", " Paris", [], "stop")


def test_harmony_gets_one_call_a_message_and_its_own_efforts(serve):
    def prompt(messages, **fields):
        text = prompt_of(*serve("harmony"), messages, add_generation_prompt=False, **fields)
        return text.replace("<|start|>", "").replace("<|message|>", ":").split("<|end|>")[:-1]

    first = '<|channel|>{"name": "f", "arguments": {"a": 1}}'
    rest = ["tool:F", 'assistant:<|channel|>{"name": "g", "arguments": {}}', "tool:G"]
    assert prompt(TWO_CALLS) == [f"assistant:R\n\nWait.{first}", *rest]
    answered = prompt([*TWO_CALLS, say("assistant", "Done.")])
    assert answered == ["assistant:Wait.", f"assistant:(R){first}", *rest, "assistant:Done."]
    for fields, level in [
        ({"reasoning_effort": "none"}, "low"),
        ({"enable_thinking": False}, "low"),
        ({"reasoning_effort": "medium"}, "medium"),
        ({"reasoning_effort": "max"}, "high"),
    ]:
        assert prompt([say("user", "U")], **fields) == [f"Reasoning: {level}user:U"]


def test_the_template_of_gpt_oss_gets_what_it_expects(conclave, model, tokenizer, real_files):
    path = real_files / "gpt-oss-20b/chat_template.jinja"
    calling = say("assistant", "", thinking="A trip.", tool_calls=[call("book", ARGUMENTS)])
    messages = [say("system", "Be brief."), *QUESTION, calling, say("tool", "Booked.")]
    described = [{"function": {"description": ""} | tool["function"]} for tool in TOOLS]
    fields = {"add_generation_prompt": True, "reasoning_effort": "high"}
    server = conclave.serve(model, "--chat-template", path)
    found = prompt_of(server, tokenizer, messages, tools=TOOLS, **fields)
    assert "A trip." in found
    assert found == tokenizer.apply_chat_template(
        messages, chat_template=path.read_text(), tools=described, tokenize=False, **fields
    )


def test_kimis_ids_name_the_tools(serve):
    def turn(first):
        f, g = f"functions.f:{first}", f"functions.g:{first + 1}"
        return (
            f'[assistant]Wait.<|tool_call_begin|>{f}<|tool_call_argument_begin|>{{"a": 1}}'
            f"<|tool_call_begin|>{g}<|tool_call_argument_begin|>{{}}[{g}]G[{f}]F"
        )

    assert prompt_of(*serve("kimi"), TWO_CALLS * 2) == turn(0) + turn(2) + "<think></think>"


def test_kimis_tools_are_typescript_or_else_sorted_json(serve):
    assert prompt_of(*serve("kimi"), QUESTION, tools=TOOLS[1:]).startswith(
        "# Tools\n\n## functions\nnamespace functions {\ntype wait = (_: {}) => any;\n}\n[user]"
    )
    schema = {"type": "object", "properties": {"a": {"oneOf": [{"type": "null"}]}}}
    tools = [{"type": "function", "function": {"parameters": schema, "name": "f"}}]
    prompt = prompt_of(*serve("kimi"), QUESTION, tools=tools)
    assert prompt.startswith(json.dumps(tools, sort_keys=True))


def test_gemmas_thought_comes_before_a_constrained_answer(serve):
    server, tokenizer = serve("gemma4")
    fields = {**favouring(tokenizer, "<channel|> <|channel>"), **saying("Paris")}
    (choice,) = server.json(CHAT, {"messages": QUESTION, "return_token_ids": True, **fields})[
        "choices"
    ]
    assert tokenizer.decode(choice["token_ids"]).startswith("<|channel>thought<channel|>")
    assert choice["message"]["content"] == "Paris"


def test_the_reasoning_config_sets_the_markers(conclave, model, tokenizer):
    flags = [
        "--reasoning-config.reasoning_start_str",
        "(",
        "--reasoning-config.reasoning_end_str",
        ")",
    ]
    server = conclave.serve(model, "--chat-template", "{{ messages[0].content }}(", *flags)
    assert summary(ask(server, max_tokens=2, **favouring(tokenizer, "a"))) == (
        "aa",
        "",
        [],
        "length",
    )
    assert summary(ask(server, **favouring(tokenizer, ")"), **saying("b"))) == ("", "b", [], "stop")


def test_check_explains_the_reasoning_config(check, model):
    def report(**config):
        return check(model, "--reasoning-config", json.dumps(config))

    assert "--reasoning-config: expected strings named" in report(reasoning_start="a")["faults"][0]
    assert "--reasoning-parser: expected one of" in report(reasoning_parser="a")["faults"][0]
    assert report(reasoning_start_str="<think>", reasoning_end_str="Enough.</think>")["loadable"]
