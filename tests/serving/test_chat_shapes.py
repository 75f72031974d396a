"""Whatever shapes a template takes, every part of a chat reaches the model or is refused."""

import json
import random
import re
import shutil

import pytest

from tests.serving.harness import CHAT

EACH = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TEMPLATES = {
    "any role": EACH,
    "parts only": (
        "{% for m in messages %}[{{ m.role }}]"
        "{% for p in m.content if p.type == 'text' %}{{ p.text }}|{% endfor %}{% endfor %}"
    ),
    "first part only": "{% for m in messages %}[{{ m.role }}]{{ m.content[0].text }}{% endfor %}",
    "first system only": (
        "{% for m in messages if m.role in ['user', 'assistant'] or"
        " (m.role == 'system' and m is sameas messages[0]) %}[{{ m.role }}]{{ m.content }}"
        "{% endfor %}"
    ),
    "no system": (
        "{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}"
        "{{ raise_exception('Take turns') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    ),
    "calls by null": (
        "{% for m in messages %}[{{ m.role }}]{% if m.content is none %}{% for c in m.tool_calls %}"
        "call {{ c.function.name + c.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    ),
    "first call only": (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}{% endfor %}"
    ),
}
PUBLISHED = ["DeepSeek-V3", "GLM-4.5", "Qwen3-30B-A3B", "Qwen3-Coder-30B-A3B-Instruct"]
PUBLISHED += ["Qwen3.5-35B-A3B", "gemma-3-27b-it", "Qwen3.6-35B-A3B-NVFP4", "gpt-oss-20b"]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, description="Does it", parameter="city"):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


@pytest.fixture
def serve(conclave, model, tokenizer):
    """Gives a function from a chat to its prompt, or to the error."""

    def start(*flags, folder=model):
        server = conclave.serve(folder, *flags)

        def prompt_of(messages, **fields):
            status, text = server.request("/tokenize", {"messages": messages, **fields})
            reply = json.loads(text)
            return tokenizer.decode(reply["tokens"]) if status == 200 else reply["error"]

        return prompt_of

    return start


def agents_chat(seed):
    """A request such as an agent sends, and each word of it that the model must see."""
    choose = random.Random(seed)
    words = []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    def content():
        return (
            word()
            if choose.random() < 0.6
            else parts(*(word() for _ in range(choose.randint(1, 3))))
        )

    def instructions(most):
        roles = choose.choices(["system", "developer"], k=choose.randint(0, most))
        return [say(role, content()) for role in roles]

    def arguments():
        return json.dumps({"a": word()})[: choose.choice([None, None, None, -2])]

    messages = [*instructions(2), say("user", content())]
    for _ in range(choose.randint(0, 3)):
        calls = [call(word(), arguments()) for _ in range(choose.randint(0, 2))]
        if calls:
            text = content() if choose.random() < 0.5 else None
            messages.append(say("assistant", text, tool_calls=calls))
            role = choose.choice(["tool", "tool", "function"])
            messages += [say(role, content(), tool_call_id=each["id"]) for each in calls]
        else:
            messages += [say("assistant", content()), *instructions(1), say("user", content())]
    tools = [tool(word(), word(), word()) for _ in range(choose.randint(0, 2))]
    return messages, tools, words


def assert_nothing_is_lost(prompt_of):
    for seed in range(60):
        messages, tools, words = agents_chat(seed)
        prompt = prompt_of(messages, tools=tools)
        assert isinstance(prompt, str), (messages, prompt)
        assert [word for word in words if word not in prompt] == [], (messages, prompt)
        assert "'type'" not in prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_lost_to_a_narrow_template(serve, name):
    assert_nothing_is_lost(serve("--chat-template", TEMPLATES[name]))


@pytest.mark.parametrize("name", PUBLISHED)
def test_nothing_is_lost_to_a_published_template(serve, real_files, name):
    assert_nothing_is_lost(serve("--chat-template", real_files / name / "chat_template.jinja"))


@pytest.mark.parametrize("name", ["GLM-4.5", "gemma-3-27b-it", "Qwen3.5-35B-A3B"])
def test_a_template_joins_parts_as_in_transformers(serve, tokenizer, real_files, name):
    path = real_files / name / "chat_template.jinja"
    messages = [say("user", parts("a ", "b")), say("assistant", parts("c", "d")), say("user", "e")]
    expected = tokenizer.apply_chat_template(
        messages, chat_template=path.read_text(), tokenize=False, add_generation_prompt=True
    )
    assert serve("--chat-template", path)(messages) == expected


def test_only_what_would_be_lost_is_rewritten(serve):
    prompt_of = serve("--chat-template", TEMPLATES["first system only"])
    system, user = say("system", "S"), say("user", "U")
    assert prompt_of([system, user]) == "[system]S[user]U"
    developer = say("developer", "D")
    assert prompt_of([system, developer, user]) == "[system]S\n\nD[user]U"
    assert prompt_of([system, user, developer]) == "[system]S[user]U\n\nD"
    assert prompt_of([user, say("assistant", "A"), system]) == "[user]U[assistant]A[user]S"
    assert prompt_of([user], tools=[tool("f")], tool_choice="none") == "[user]U"
    calling = say("assistant", None, tool_calls=[call("f", '{"a": 1}')])
    assert prompt_of([user, calling, say("tool", "R"), user]) == (
        '[user]U[assistant]<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
        "[user]<tool_response>\nR\n</tool_response>\nU"
    )
    prompt_of = serve("--chat-template", TEMPLATES["calls by null"])
    assert prompt_of([user, calling, say("function", "R")]) == (
        '[user]U[assistant]call f{"a": 1}[tool]R'
    )


def test_calls_stay_native_beside_blank_text_and_with_any_id(serve):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}{% if c.id | length != 9 %}"
        "{{ raise_exception('Nine') }}{% endif %}({{ c.id }}){{ c.function | tojson }}"
        "{% else %}({{ m.tool_call_id }}){{ m.content }}{% endfor %}{% endfor %}"
    )
    calling = say("assistant", "\n\n", tool_calls=[call("f", "null")])
    prompt = serve("--chat-template", template)([calling, say("tool", "R", tool_call_id="f")])
    assert re.fullmatch(r'(\(\w{9}\))\{"name": "f", "arguments": \{}}\1R', prompt)


def test_a_schema_that_the_template_cannot_list_is_described(serve):
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}"
        "{% for key in t.function.parameters.properties %} {{ key }}{% endfor %}{% endfor %}" + EACH
    )
    prompt_of = serve("--chat-template", template)
    listed = {"properties": {"city": {}}}
    for schema, start in [(listed, "f city[user]"), ({"anyOf": [listed]}, "[system]## Tools")]:
        tools = [{"function": {"name": "f", "input_schema": schema}}]
        prompt = prompt_of([say("user", "U")], tools=tools)
        assert (prompt.startswith(start), "city" in prompt) == (True, True)


def test_tools_are_described_in_the_models_dialect(serve, real_files):
    prompt_of = serve("--chat-template", real_files / "DeepSeek-V3/chat_template.jinja")
    prompt = prompt_of([say("system", "Be brief."), say("user", "Rain?")], tools=[tool("weather")])
    system, question = prompt.split("<｜User｜>")
    assert json.dumps(tool("weather")["function"], separators=(",", ":")) in system
    assert "Be brief.\n\n" in system
    assert "<｜tool▁call▁begin｜>function<｜tool▁sep｜>tool_name\n```json\n" in system
    assert question.startswith("Rain?<｜Assistant｜>")


def test_what_cannot_be_shown_is_refused_by_its_place(serve):
    prompt_of = serve("--chat-template", TEMPLATES["first system only"])
    user = say("user", "U")
    for messages, fields, param in [
        ([user, user, say("critic", "C")], {}, "messages[2].content"),
        ([user, say("user", "U", reasoning="R")], {}, "messages[1].reasoning"),
        ([say("system", "S", tools=[tool("f")]), user], {}, "messages[0].tools"),
        ([user, say("assistant", "A", prefix=True)], {}, "messages[1].prefix"),
        ([user], {"documents": [{"title": "T", "text": "D"}]}, "documents"),
    ]:
        error = prompt_of(messages, **fields)
        assert (error["code"], error["param"]) == (400, param)
    last_only = serve("--chat-template", "{{ messages[-1].content }}")
    assert last_only([user]) == "U"
    assert last_only([user, say("assistant", "A"), user])["param"] == "messages[0].content"
    assert "Take turns" in serve("--chat-template", TEMPLATES["no system"])([user, user])["message"]


def test_parts_that_hold_text_or_reasoning_are_read_as_such(serve):
    prompt_of = serve("--chat-template", EACH.replace("]{{", "]({{ m.reasoning_content }}){{"))
    for part in [
        {"type": "thinking", "thinking": "R", "signature": "x"},
        {"type": "thinking", "thinking": parts("R")},
        {"type": "reasoning", "text": "R"},
    ]:
        answer = say("assistant", [part, {"type": "output_text", "text": "A"}])
        question = say("user", [{"type": "input_text", "text": "U"}, "V"])
        assert prompt_of([question, answer]) == "[user]()U\nV[assistant](R)A"
    for fields in [
        {"thinking": "R"},
        {"reasoning_content": "R", "thinking_blocks": [{"type": "thinking", "thinking": "R"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "R"}]},
    ]:
        assert prompt_of([say("assistant", "", refusal="No", **fields)]) == "[assistant](R)No"


def test_a_chat_with_tools_gets_the_template_for_them(conclave, model, tokenizer, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(model, tmp_path / "model")
    named = AutoTokenizer.from_pretrained(folder)
    with_tools = "{{ tools | tojson }}<tool_call></tool_call>" + EACH
    named.chat_template = {"default": EACH, "tool_use": with_tools, "rag": "{{ 1 / 0 }}"}
    named.save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    server = conclave.serve(folder)
    for fields in ({}, {"tools": [tool("f")]}):
        messages = [say("user", "U")]
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True, **fields}
        expected = named.apply_chat_template(messages, tokenize=False, **fields)
        assert tokenizer.decode(server.json(CHAT, body)["prompt_token_ids"]) == expected


def test_every_switch_for_thinking_reaches_the_template(serve):
    template = "{{ messages[0].content }}{{ enable_thinking }} {{ reasoning_effort }}"
    defaults = ("--default-chat-template-kwargs", '{"enable_thinking": false}')
    prompt_of = serve("--chat-template", template, *defaults)
    for fields, expected in [
        ({}, "False "),
        ({"reasoning_effort": "high"}, "True high"),
        ({"reasoning_effort": "none"}, "False none"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "False low",
        ),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "max"}},
            "True low",
        ),
        ({"reasoning": {"effort": "low"}}, "True low"),
        ({"reasoning": {"enabled": True}}, "True "),
        ({"reasoning": {"max_tokens": 9}}, "True "),
        ({"enable_thinking": True}, "True "),
        ({"think": True}, "True "),
        ({"thinking": {"type": "adaptive", "clear_thinking": False}}, "True "),
        ({"thinking": False, "reasoning": {"effort": "low", "summary": "auto"}}, "False low"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": True}}, "True low"),
    ]:
        assert prompt_of([say("user", "U")], **fields) == "U" + expected
    refusal = prompt_of([say("user", "U")], reasoning={"max_tokens": "many"})
    assert refusal["param"] == "reasoning.max_tokens"
