"""A prompt that is far too long is refused in little memory, and one that just fits never is."""

import json

import pytest

from tests.serving.harness import CHAT, COMPLETIONS, QUESTION
from tests.serving.pressure import MIB
from tests.serving.test_chat_shapes import PUBLISHED, TEMPLATES, call, parts, say, tool

CONTEXT = 1 << 17
# A template that shows only the last turn's reasoning.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role }}]"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{% endfor %}"
)
# One that writes much before any chat.
WORDY = "{{ 'Be kind. ' * 3000 }}" + TEMPLATES["any role"]
# One that writes a call at length, but only the first of a message.
ONE_CALL = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if m.tool_calls %}"
    "{{ '-+' * 100 }}{{ m.tool_calls[0].function | tojson }}{% endif %}{% endfor %}"
)


def turns(count, answer="b", **more):
    return {"messages": [say("user", "a"), say("assistant", answer, **more)] * count + QUESTION}


def steps(count):
    step = [say("assistant", "", tool_calls=[call("f", "{}")]), say("tool", "a", tool_call_id="f")]
    return {"messages": QUESTION + step * count, "tools": [tool("f")]}


def steps_and_a_question(count):
    """Its end changes how a template writes all the steps before it."""
    calls = say("assistant", "", tool_calls=[call("f", "{}"), call("g", "{}")])
    results = [say("tool", "a", tool_call_id=name) for name in "fg"]
    body = steps(count)
    return {**body, "messages": [*body["messages"], calls, *results, say("system", "b"), *QUESTION]}


SHAPES = {
    "turns": turns,
    "thoughts": lambda count: turns(count, f"<think>{'Hm. ' * 20}</think>b"),
    "reasoning": lambda count: turns(count, reasoning_content="Hm. " * 20),
    "steps": steps,
    "question": steps_and_a_question,
    "parts": lambda count: {"messages": [say("user", parts(*["one, two"] * count))]},
    "tools": lambda count: {"messages": QUESTION, "tools": [tool("f", "", "a")] * count},
}


def error_of(server, path, body):
    status, text = server.request(path, body)
    assert status == 400, text
    return json.loads(text)["error"]


@pytest.fixture(scope="module")
def frugal(new_launcher, model):
    """Its budget is too small to render or tokenize any of these prompts whole."""
    with new_launcher() as launcher:
        template = TEMPLATES["first call only"].replace(
            "{{ m.content }}", "{{ m.content | tojson }}"
        )
        yield launcher.serve(model, "--request-memory-mib", 32, "--chat-template", template)


@pytest.mark.parametrize("shape", ["turns", "steps", "parts", "tools"])
def test_a_chat_of_many_short_items_is_refused_for_its_length(frugal, shape):
    count = {"turns": 20_000, "steps": 10_000, "parts": 40_000, "tools": 8_000}[shape]
    error = error_of(frugal, CHAT, SHAPES[shape](count))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages"), error


@pytest.mark.parametrize("start", ["", " the" * 3000], ids=["alone", "after_sparse_text"])
def test_one_long_word_is_refused_for_its_length(frugal, start):
    error = error_of(frugal, COMPLETIONS, {"prompt": start + "xé" * (MIB // 2)})
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt"), error


def assert_is_counted_exactly(server, path, body_of):
    """Asking for too many tokens shows the count of a prompt that fits, with no need to run it."""

    def count(size):
        return server.json("/tokenize", body_of(size))["count"]

    few, more = count(100), count(200)
    size = 100 + 100 * (CONTEXT - 1 - few) // (more - few)
    error = error_of(server, path, {**body_of(size), "max_tokens": CONTEXT})
    assert f"the prompt's {count(size)} tokens leave room" in error["message"]


def test_a_text_that_just_fits_is_counted_exactly(server):
    assert_is_counted_exactly(server, COMPLETIONS, lambda n: {"prompt": "the cat é " * n})


@pytest.mark.parametrize(
    ("template", "shape"),
    [
        (FORGETFUL, "thoughts"),
        (WORDY, "turns"),
        (ONE_CALL, "question"),
        (TEMPLATES["no system"], "turns"),
    ],
    ids=["forgetful", "wordy", "rewritten", "strict"],
)
def test_a_chat_that_just_fits_is_counted_exactly(conclave, model, template, shape):
    server = conclave.serve(model, "--chat-template", template, "--tool-call-parser", "hermes")
    assert_is_counted_exactly(server, CHAT, SHAPES[shape])


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED)
def test_no_chat_that_fits_a_published_template_is_refused(conclave, model, real_files, name):
    template = real_files / name / "chat_template.jinja"
    server = conclave.serve(model, "--chat-template", template, "--tool-call-parser", "hermes")
    for body_of in SHAPES.values():
        assert_is_counted_exactly(server, CHAT, body_of)
