"""What a published chat template writes for an assistant's message is read back as that message."""

import json
import re

import pytest

from tests.text.jinja_reference import compile_template
from tests.text.test_chat_templates import ARGUMENTS, QUESTION, TOOLS, say

DEEPSEEK_END = "<｜end▁of▁sentence｜>"
CALLS = [
    ("weather", ARGUMENTS),
    ("now", {}),
    ("weather", {"city": "12", "optional": None, "either": False, "hours": [1e-07, -2]}),
    ("weather", {"city": '\n  if a < b:\n\tprint("\\n</tool_call>", 東京)\n', "unit": "°C"}),
    ("weather", {"city": "", "anything": ["it's", 'a "b"\x1b\n', None, True, {"a": []}]}),
    ("weather", {"city": '{"a": 1}', "optional": "true", "place": {"x": 0.5, "</think>": "}"}}),
]


def parse(probe, **request):
    reasoning, content, calls = probe("parse", **request)
    return reasoning, content, [(call["name"], json.loads(call["arguments"])) for call in calls]


def message(content, calls, encode=dict):
    made = [
        {"type": "function", "function": {"name": name, "arguments": encode(arguments)}}
        for name, arguments in calls
    ]
    return say("assistant", content, reasoning_content="Hm,\n\na < b.", tool_calls=made)


def assert_same(found, reasoning, content, calls):
    # Python counts True as 1, and JSON does not.
    assert json.dumps(found) == json.dumps([reasoning, content, calls])


@pytest.mark.parametrize("content", ["", "One moment.\n\nPlease wait."])
@pytest.mark.parametrize(
    ("model", "end", "reasons", "encode"),
    [
        ("Qwen3-30B-A3B", "<|im_end|>\n", True, dict),
        ("Qwen3-Coder-30B-A3B-Instruct", "<|im_end|>\n", False, dict),
        ("Qwen3.5-35B-A3B", "<|im_end|>\n", True, dict),
        ("Qwen3.6-35B-A3B-NVFP4", "<|im_end|>\n", True, dict),
        ("GLM-4.5", "", True, dict),
        ("DeepSeek-V3", DEEPSEEK_END, False, json.dumps),
    ],
)
def test_published_templates(probe, real_files, model, end, reasons, encode, content):
    source = (real_files / model / "chat_template.jinja").read_text()

    def render(*messages, **more):
        return compile_template(source).render(messages=messages, tools=TOOLS, **more)

    # DeepSeek's template opens the reasoning only for a reply that is yet to come.
    prompt = render(QUESTION, add_generation_prompt=True).removesuffix("<think>\n")
    for calls in [CALLS, *([call] for call in CALLS)]:
        said = message(content, calls, encode)
        whole = render(QUESTION, said)
        assert whole.startswith(prompt)
        reply = whole.removeprefix(prompt).removesuffix(end)
        found = parse(probe, source=source, tools=TOOLS, prompt=prompt, reply=reply)
        assert_same(found, said["reasoning_content"] if reasons else "", content, calls)


@pytest.mark.parametrize(
    ("model", "variables", "reply", "expected"),
    [
        ("DeepSeek-V3", {}, "a</think>b", ("a", "b")),
        ("Qwen3-30B-A3B", {}, "b", ("", "b")),
        ("Qwen3-30B-A3B", {"enable_thinking": False}, "<think>b", ("", "<think>b")),
        ("GLM-4.5", {"enable_thinking": False}, "<think>b", ("", "<think>b")),
        ("Qwen3-Coder-30B-A3B-Instruct", {}, "<think>b", ("", "<think>b")),
    ],
)
def test_the_prompt_says_where_a_reply_starts(probe, real_files, model, variables, reply, expected):
    source = (real_files / model / "chat_template.jinja").read_text()
    template = compile_template(source)
    prompt = template.render(messages=[QUESTION], add_generation_prompt=True, **variables)
    assert parse(probe, source=source, tools=[], prompt=prompt, reply=reply) == (*expected, [])


@pytest.mark.parametrize(("name", "arguments"), CALLS)
def test_the_published_template_of_gpt_oss(probe, real_files, name, arguments):
    source = (real_files / "gpt-oss-20b/chat_template.jinja").read_text()

    def render(*messages, **more):
        return compile_template(source).render(messages=messages, tools=TOOLS, **more)

    prompt = render(QUESTION, add_generation_prompt=True)
    for said, end, expected in [
        (message("", [(name, arguments)]), "<|call|>", ("", [(name, arguments)])),
        (say("assistant", "Gut."), "<|return|>", ("Gut.", [])),
    ]:
        reply = render(QUESTION, said | {"thinking": "Hm."}).removeprefix(prompt).removesuffix(end)
        found = parse(probe, source=source, tools=TOOLS, prompt=prompt, reply=reply)
        assert_same(found, "Hm.", *expected)


def test_other_templates_show_no_dialect(probe, real_files):
    source = (real_files / "gemma-3-1b-it/chat_template.jinja").read_text()
    with pytest.raises(ValueError, match="no dialect"):
        probe("parse", source=source)


@pytest.mark.parametrize("pair", [1, 3])
def test_deepseek_v4s_published_replies(probe, real_files, pair):
    folder = real_files / "DeepSeek-V4-Flash"
    given = json.loads((folder / f"encoding_test_input_{pair}.json").read_text())
    messages = given["messages"] if isinstance(given, dict) else given
    text = (folder / f"encoding_test_output_{pair}.txt").read_text()
    replies = re.finditer(f"<｜Assistant｜><think>(.*?){DEEPSEEK_END}", text, re.DOTALL)
    answers = [each for each in messages if each["role"] == "assistant"]
    assert any("tool_calls" in answer for answer in answers)
    for answer, reply in zip(answers, replies, strict=True):
        prompt = text[: reply.start(1)]
        found = parse(probe, folder=str(folder), tools=[], prompt=prompt, reply=reply[1])
        functions = [call["function"] for call in answer.get("tool_calls", [])]
        calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
        assert_same(found, answer["reasoning_content"], answer.get("content") or "", calls)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "deepseek_v41"])
def test_deepseeks_built_in_encodings(probe, tmp_path, model_type, thinking):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))

    def render(*messages):
        variables = {"messages": messages, "tools": TOOLS, "thinking": thinking}
        return probe("built_in", folder=str(tmp_path), variables=variables)

    said = message("One moment.", CALLS)
    prompt = render(QUESTION)
    reply = render(QUESTION, said).removeprefix(prompt).removesuffix(DEEPSEEK_END)
    found = parse(probe, folder=str(tmp_path), tools=TOOLS, prompt=prompt, reply=reply)
    assert_same(found, said["reasoning_content"] if thinking else "", "One moment.", CALLS)
