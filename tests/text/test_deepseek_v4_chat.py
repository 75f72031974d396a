"""DeepSeek-V4's built-in chat encoding."""

import json
import re

import pytest

from tests.text.test_chat_templates import ARGUMENTS, TOOLS, say

END = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ANSWER = "<｜Assistant｜></think>"
THINK = "<｜Assistant｜><think>"
QUESTION = say("user", "Q")
REASONED = say("assistant", "A", reasoning_content="R")


def calls(*arguments):
    made = [
        {"id": str(index), "function": {"name": "f", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return say("assistant", None, tool_calls=made)


@pytest.mark.parametrize("pair", [1, 2, 3, 4])
def test_the_published_pairs(probe, real_files, pair):
    folder = real_files / "DeepSeek-V4-Flash"
    given = json.loads((folder / f"encoding_test_input_{pair}.json").read_text())
    variables = given if isinstance(given, dict) else {"messages": given}
    prompt = probe("built_in", folder=str(folder), variables={**variables, "thinking": pair != 4})
    assert prompt.encode() == (folder / f"encoding_test_output_{pair}.txt").read_bytes()


def test_other_models_have_no_built_in_encoding(probe, tmp_path):
    with pytest.raises(ValueError, match="none"):
        probe("built_in", family="DeepSeek V3", folder=str(tmp_path), variables={})


@pytest.mark.parametrize(
    ("variables", "ending"),
    [
        ({}, THINK),
        ({"enable_thinking": False}, ANSWER),
        ({"reasoning_effort": "none"}, ANSWER),
        ({"thinking": True}, THINK),
        ({"enable_thinking": True}, THINK),
        ({"reasoning_effort": "low"}, THINK),
        ({"thinking": True, "reasoning_effort": "none"}, ANSWER),
        ({"thinking": False, "reasoning_effort": "max"}, ANSWER),
        ({"add_generation_prompt": False}, ""),
    ],
)
def test_the_variables_choose_the_mode(encode, variables, ending):
    assert encode([say("system", "S"), QUESTION], (), (), **variables) == f"S{USER}Q{ending}"


@pytest.mark.parametrize(
    ("config", "effort", "opening"),
    [
        ({}, "high", "S"),
        ({}, "max", "Reasoning Effort: Absolute maximum .*\n.*\n.*\n\nS"),
        ({"dspark_block_size": 5}, "low", "S"),
        ({"dspark_block_size": 5}, "high", "Reasoning Effort: Absolute maximum .*\n.*\n.*\n\nS"),
        ({"dspark_block_size": 5}, None, "Reasoning Effort: Absolute maximum .*\n.*\n.*\n\nS"),
        ({"dspark_block_size": 5}, "xhigh", "Reasoning Effort: Absolute maximum .*\n.*\n.*\n\nS"),
        ({"dspark_block_size": 5}, "max", "Reasoning Effort: Beyond maximum .*\n.*\n.*\n\nS"),
    ],
)
def test_each_release_has_its_own_efforts(encode, config, effort, opening):
    prompt = encode([say("system", "S"), QUESTION], config, (), reasoning_effort=effort)
    assert re.fullmatch(f"{opening}{USER}Q{THINK}", prompt)


@pytest.mark.parametrize(
    ("config", "encoder", "opening"),
    [({}, "Beyond maximum", "Reasoning Effort"), ({"dspark_block_size": 5}, "Absolute", USER)],
)
def test_the_releases_own_encoder_outweighs_its_drafter(encode, tmp_path, config, encoder, opening):
    (tmp_path / "encoding").mkdir()
    (tmp_path / "encoding/encoding_dsv4.py").write_text(encoder)
    assert encode([QUESTION], config, ()).startswith(opening)


@pytest.mark.parametrize("thinking", [False, True])
def test_the_developers_text_always_stays(encode, thinking):
    developer, ending = say("developer", "D"), THINK if thinking else ANSWER
    messages = [say("system", "S"), developer, QUESTION, REASONED, developer, QUESTION]
    expected = f"S\n\nD{USER}Q{ANSWER}A{END}{USER}D{USER}Q{ending}"
    assert encode(messages, thinking=thinking) == expected


def test_earlier_reasoning_is_dropped_unless_there_are_tools(encode):
    messages = [QUESTION, REASONED, QUESTION, REASONED]
    plain, reasoned = f"{USER}Q{ANSWER}A{END}", f"{USER}Q{THINK}R</think>A{END}"
    whole = reasoned + reasoned
    assert encode(messages) == plain + plain
    assert encode(messages, thinking=True) == plain + reasoned
    assert encode(messages, thinking=True, drop_thinking=False) == whole
    assert encode(messages, thinking=True, tools=TOOLS).endswith(whole)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([QUESTION, QUESTION], f"{USER}Q\n\nQ{ANSWER}"),
        ([say("user", [{"type": "text", "text": "Q"}] * 2)], f"{USER}Q\n\nQ{ANSWER}"),
        ([REASONED, QUESTION], f"{ANSWER}A{END}{USER}Q{ANSWER}"),
        ([QUESTION, say("system", "S")], f"{USER}QS{ANSWER}"),
        ([QUESTION, say("latest_reminder", "L")], f"{USER}Q{ANSWER}<｜latest_reminder｜>L"),
        ([say("user", "Q", task="query")], f"{USER}Q<｜query｜>"),
        ([QUESTION, say("assistant", "A", task="title")], f"{USER}Q{ANSWER}A{END}<｜title｜>"),
    ],
)
def test_unusual_orders_of_turns(encode, messages, expected):
    assert encode(messages) == expected


def test_tools_and_the_response_format_follow_the_system_text(encode):
    schema = {"type": "object", "title": "é"}
    prompt = encode([say("system", "S", response_format=schema), QUESTION], tools=TOOLS)
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in TOOLS)
    assert prompt.startswith("S\n\n## Tools\n\n")
    assert f"Schemas\n\n{lines}\n\nYou MUST" in prompt
    assert "calls.\n\n\n## Response Format:\n\n" in prompt
    assert prompt.endswith(f":\n{json.dumps(schema, ensure_ascii=False)}{USER}Q{ANSWER}")


def test_arguments_are_raw_strings_or_pythons_json(encode):
    def invoke(arguments):
        lines = "\n".join(
            f'<｜DSML｜parameter name="{name}" string="{str(isinstance(value, str)).lower()}">'
            f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            "</｜DSML｜parameter>"
            for name, value in arguments.items()
        )
        return f'<｜DSML｜invoke name="f">\n{lines}\n</｜DSML｜invoke>\n'

    arguments = {**ARGUMENTS, "text": '"a"\n<b>', "numbers": [1e15, 1e-5, 2.0], "names": ["é\n"]}
    message = calls(json.dumps(arguments), arguments, "{}", "", '{"broken', "[1]")
    parsed = [arguments, arguments, {}, {}, {"arguments": '{"broken'}, {"arguments": "[1]"}]
    block = f"<｜DSML｜tool_calls>\n{''.join(map(invoke, parsed))}</｜DSML｜tool_calls>"
    assert encode([QUESTION, message]) == f"{USER}Q{ANSWER}\n\n{block}{END}"


def test_results_come_in_the_order_of_their_calls(encode):
    first, second, third = (say("tool", name, tool_call_id=name) for name in "012")
    prompt = encode([QUESTION, calls("", "", ""), third, first, QUESTION, second])
    parts = [f"<tool_result>{name}</tool_result>" for name in "012"]
    parts.insert(2, "Q")
    assert prompt.endswith(END + USER + "\n\n".join(parts) + ANSWER)


@pytest.mark.parametrize(
    ("messages", "variables", "error"),
    [
        ([], {}, "messages is empty"),
        ("Q", {}, 'messages: expected a list, found "Q"'),
        ([QUESTION, 3], {}, "messages[1]: expected an object, found number"),
        ([say("robot\n", "Q")], {}, "messages[0].role: expected one of system, user, assistant"),
        ([say("user", None)], {}, "messages[0].content: expected a string, found null"),
        ([say("user", [{"type": "image"}])], {}, 'content[0].type: expected "text"'),
        ([say("user", "Q", task="sing")], {}, "messages[0].task: expected one of action, query"),
        ([calls(3)], {}, "tool_calls[0].function.arguments: expected a string, found number"),
        ([QUESTION], {"tools": [{"function": {}}]}, "tools[0].function.name: expected a"),
        ([QUESTION], {"thinking": "yes"}, 'thinking: expected true or false, found "yes"'),
        ([QUESTION], {"reasoning_effort": "huge"}, "reasoning_effort: expected one of none"),
    ],
)
def test_malformed_input_is_named(encode, messages, variables, error):
    with pytest.raises(ValueError, match=re.escape(error)):
        encode(messages, **variables)
