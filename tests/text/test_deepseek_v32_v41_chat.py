"""Where the built-in encodings of DeepSeek-V3.2 and V4.1 differ from V4's."""

import json
import re

import pytest

from tests.text.test_chat_templates import TOOLS, say
from tests.text.test_deepseek_v4_chat import ANSWER, END, QUESTION, REASONED, THINK, USER, calls

V32 = {"model_type": "deepseek_v32"}
V41 = {"model_type": "deepseek_v41"}
SYSTEM = "<｜System｜>"


def effort(percent):
    scale = "(range 1-100, the higher the value, the more thorough the reasoning)"
    return f"{SYSTEM}Reasoning Effort: {percent} {scale}\n\n"


def test_v41s_published_examples(probe, real_files):
    folder = real_files / "DeepSeek-V4.1-Flash"
    examples = json.loads((folder / "encoding-examples.json").read_text())
    assert len(examples) == 15
    for example in examples:
        variables = example["request"]
        if "thinking" in variables:
            variables["thinking"] = variables["thinking"]["type"] == "enabled"
        found = probe("built_in", family="", folder=str(folder), variables=variables)
        assert found == example["prompt"]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "deepseek_v41_text"},
        {"architectures": ["DeepseekV41ForCausalLM"]},
        {"model_type": "other", "architectures": ["DeepseekV41ForConditionalGeneration"]},
    ],
)
def test_v41_is_known_by_either_label(encode, config):
    assert encode([QUESTION], config, ()) == f"{effort(75)}{USER}Q{THINK}"


def test_v41s_effort_is_a_level_or_a_number(encode):
    for given, percent in [("minimal", 50), ("medium", 75), ("max", 100), (1, 1), (100, 100)]:
        assert encode([QUESTION], V41, (), reasoning_effort=given).startswith(effort(percent))
    assert encode([QUESTION], V41, (), reasoning_effort="none") == f"{USER}Q{ANSWER}"
    for given in (0, 101, 50.5, True):
        with pytest.raises(ValueError, match="reasoning_effort: expected"):
            encode([QUESTION], V41, (), reasoning_effort=given)


# The expected prompts are those of DeepSeek's deepseek-recipe 0.2.0.
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([say("system", "S"), say("system", "T"), QUESTION], f"S{SYSTEM}T{USER}Q"),
        ([QUESTION, REASONED, say("system", "S")], f"{USER}Q{ANSWER}A{END}{SYSTEM}S"),
        ([QUESTION, say("latest_reminder", "L")], f"{USER}Q<｜latest_reminder｜>L"),
        ([REASONED, QUESTION], f"{ANSWER}A{END}{USER}Q"),
    ],
)
def test_v41s_orders_of_turns(encode, messages, expected):
    assert encode(messages, V41, ()) == effort(75) + expected + THINK


def test_v41_without_thinking_opens_only_system_text_that_is_there(encode):
    assert encode([say("system", ""), QUESTION], V41) == f"{USER}Q{ANSWER}"
    prompt = encode([QUESTION], V41, tools=[{"function": {"name": "f", "strict": True}}])
    assert prompt.startswith(f"{SYSTEM}\n\n## Tools\n\n")
    none = {"type": "object", "properties": {}, "additionalProperties": False, "required": []}
    assert f"\n{json.dumps({'name': 'f', 'description': '', 'parameters': none})}\n" in prompt


def test_v32_thinks_only_if_asked(encode):
    assert encode([say("system", "S"), QUESTION], V32, ()) == f"S{USER}Q{ANSWER}"
    assert encode([QUESTION], V32, (), enable_thinking=True) == f"{USER}Q{THINK}"
    assert encode([QUESTION, QUESTION], V32, thinking=True) == f"{USER}Q{ANSWER}{USER}Q{THINK}"


def test_v32s_results_are_in_no_turn_and_keep_the_questions_reasoning(encode):
    calling = calls('{"a": 1}', "") | {"reasoning_content": "R"}
    results = [say("tool", name, tool_call_id=name) for name in "10"]
    prompt = encode([QUESTION, calling, *results] * 2, V32, thinking=True, tools=TOOLS)
    block = (
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
        f"{END}\n\n<function_results>\n<result>0</result>\n<result>1</result>\n</function_results>"
    )
    lines = "".join(json.dumps(tool["function"], ensure_ascii=False) + "\n" for tool in TOOLS)
    assert prompt.startswith("\n\n## Tools\n\nYou have access to a set of tools you can use")
    assert prompt.endswith(
        f"<functions>\n{lines}</functions>\n{USER}Q{ANSWER}{block}\n\n</think>"
        f"{USER}Q{THINK}R</think>{block}\n\n<think>"
    )


def test_v32_has_a_developer_but_no_reminder(encode):
    expected = f"{USER}\n\n# The user's message is: D{ANSWER}"
    assert encode([say("developer", "D")], V32) == expected
    with pytest.raises(ValueError, match=re.escape("messages[1].role: expected a role that V3.2")):
        encode([QUESTION, say("latest_reminder", "L")], V32)
