"""Tools, reasoning and constraints in chat. A constraint puts the words in the model's mouth."""

import copy
import json
import re

import openai
import pydantic
import pytest

from tests.serving.grpc_client import GENERATE, GrpcClient
from tests.serving.harness import CHAT, QUESTION
from tests.serving.openai_client import openai_client
from tests.serving.thinking_model import (
    CALLING,
    CALLS,
    HISTORY,
    TEMPLATE,
    TOOLS,
    TRIP,
    opening,
    saying,
)


def as_clients_send(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = None
    return messages


@pytest.fixture(scope="module")
def tokenizer(thinking_tokenizer):
    return thinking_tokenizer


@pytest.fixture(scope="module")
def server(thinker):
    return thinker


def ask(server, messages=QUESTION, **fields):
    """The one choice of a reply, which must be the same whole and streamed."""
    chat = openai_client(server).chat.completions
    request = {"model": "", "messages": messages, "max_tokens": 1000, "seed": 1}
    (whole,) = chat.create(**request, extra_body=fields).choices
    with chat.stream(**request, extra_body=fields) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    assert summary(streamed) == summary(whole)
    for choice in (whole, streamed):
        ids = [call.id for call in choice.message.tool_calls or []]
        assert len(set(ids)) == len(ids)
        assert all(re.fullmatch("call_[0-9a-f]{32}", each) for each in ids)
    return whole


def parsed(arguments):
    try:
        return json.loads(arguments)
    except json.JSONDecodeError:
        return None


def summary(choice):
    """The reasoning, the content, the calls and the finish reason."""
    message = choice.message
    reasoning = getattr(message, "reasoning", "")
    assert getattr(message, "reasoning_content", "") == reasoning
    functions = [call.function for call in message.tool_calls or []]
    calls = [(function.name, parsed(function.arguments)) for function in functions]
    return reasoning, message.content or "", calls, choice.finish_reason


def prompt_of(server, tokenizer, messages, **fields):
    return tokenizer.decode(server.json("/tokenize", {"messages": messages, **fields})["tokens"])


def test_tools_and_their_results_reach_the_template_as_in_transformers(server, tokenizer):
    fields = {"tools": TOOLS, "documents": [{"title": "b", "text": "a"}]}
    expected = tokenizer.apply_chat_template(
        HISTORY, chat_template=TEMPLATE, add_generation_prompt=True, opening="So", **fields
    )["input_ids"]
    messages = as_clients_send(HISTORY)
    for _ in ("reasoning_content", "reasoning"):
        extra = {"return_token_ids": True, **fields, **opening("So")}
        reply = openai_client(server).chat.completions.create(
            model="", messages=messages, max_tokens=1, extra_body=extra
        )
        assert reply.prompt_token_ids == expected
        messages[2]["reasoning"] = messages[2].pop("reasoning_content", None)


@pytest.mark.parametrize(
    "name", ["Qwen3-30B-A3B", "Qwen3-Coder-30B-A3B-Instruct", "GLM-4.5", "DeepSeek-V3"]
)
def test_published_templates_get_what_they_expect(conclave, model, tokenizer, real_files, name):
    path = real_files / name / "chat_template.jinja"
    # This one takes the arguments only as a string.
    messages = as_clients_send(HISTORY) if name == "DeepSeek-V3" else copy.deepcopy(HISTORY)
    messages[2]["content"] = ""
    fields = {"tools": TOOLS[:1], "add_generation_prompt": True}
    if name == "DeepSeek-V3":
        del fields["tools"]  # which it does not show
    expected = tokenizer.apply_chat_template(
        messages, chat_template=path.read_text(), tokenize=False, **fields
    )
    server = conclave.serve(model, "--chat-template", path)
    assert prompt_of(server, tokenizer, as_clients_send(HISTORY), **fields) == expected


def test_a_developer_is_the_system_to_a_template_that_knows_none(server, tokenizer):
    developer, system = (
        prompt_of(server, tokenizer, [{"role": role, "content": "Be brief."}])
        for role in ("developer", "system")
    )
    assert developer == system


@pytest.mark.parametrize("role", ["assistant", "user"], ids=["trimmed", "untrimmed"])
def test_the_final_message_is_continued_as_in_transformers(server, tokenizer, role):
    messages = [*QUESTION, {"role": role, "content": "It is "}]
    expected = tokenizer.apply_chat_template(
        messages, chat_template=TEMPLATE, continue_final_message=True, tokenize=False
    )
    assert prompt_of(server, tokenizer, messages, continue_final_message=True) == expected
    choice = ask(server, messages, continue_final_message=True, **saying(" Paris"))
    assert summary(choice) == ("", " Paris", [], "stop")


def test_reasoning_that_is_continued_may_come_in_parts(server):
    parts = [{"type": "text", "text": text} for text in ("<think>", "So")]
    messages = [*QUESTION, {"role": "user", "content": parts}]
    choice = ask(server, messages, continue_final_message=True, max_tokens=3, ignore_eos=True)
    assert (choice.message.content, choice.finish_reason) == (None, "length")


def test_calls_are_taken_out_of_the_text_unless_none_is_wanted(server):
    fields = {"tools": TOOLS, **saying("Sure." + CALLING)}
    assert summary(ask(server, **fields)) == ("", "Sure.", CALLS, "tool_calls")
    assert summary(ask(server, parallel_tool_calls=False, **fields))[2] == CALLS[:1]
    assert summary(ask(server, tool_choice="none", **fields)) == ("", "Sure." + CALLING, [], "stop")
    assert ask(server, tools=TOOLS, **saying(CALLING)).message.content is None


def test_a_call_that_is_cut_off_ends_by_length(server):
    choice = ask(server, tools=TOOLS, max_tokens=45, **saying(CALLING))
    assert summary(choice)[2:] == ([("book", None)], "length")


def test_a_stop_string_ends_only_the_answer(server, tokenizer):
    fields = {"tools": TOOLS, "stop": ["paulo", "name", "END"]}
    choice = ask(server, **fields, **saying(CALLING + "So END it is"))
    assert summary(choice) == ("", "So ", CALLS, "tool_calls")
    assert choice.stop_reason == "END"
    lines = {"tools": TOOLS, "stop": "\n"}
    assert summary(ask(server, **lines, **saying("So\n" + CALLING))) == ("", "So", [], "stop")
    apart = "So" + CALLING.replace("><", ">\n<")
    assert summary(ask(server, **lines, **saying(apart))) == ("", "So", CALLS, "tool_calls")

    end = tokenizer.convert_tokens_to_ids("</think>")
    # The penalty wears the first bias down, until the second wins.
    script = {"logit_bias": {tokenizer.convert_tokens_to_ids("Q"): 100, end: 80}, "temperature": 0}
    fields = {**script, "frequency_penalty": 2, **opening("<think>"), **saying("aQQb")}
    reasoning, *rest = summary(ask(server, stop="QQ", **fields))
    assert re.fullmatch("Q{3,}", reasoning)
    assert rest == ["a", [], "stop"]


def test_reasoning_is_counted_and_when_hidden_is_not_spelt_out(server, tokenizer):
    letter, end = tokenizer.convert_tokens_to_ids(["Q", "</think>"])
    body = {"messages": QUESTION, "logit_bias": {letter: 100, end: 80}, "frequency_penalty": 2}
    body |= {"temperature": 0, "logprobs": True, "return_token_ids": True}
    body |= {**opening("<think>"), **saying("Yes")}
    shown, hidden = (server.json(CHAT, {**body, "include_reasoning": on}) for on in (True, False))
    (whole,), (answer,) = shown["choices"], hidden["choices"]
    count = whole["token_ids"].index(end)
    assert count == len(whole["message"]["reasoning"]) > 0
    for reply in (shown, hidden):
        assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": count}
    assert answer["token_ids"] == whole["token_ids"][count + 1 :]
    assert answer["logprobs"]["content"] == whole["logprobs"]["content"][count + 1 :]


def test_only_allowed_tools_are_offered(server, tokenizer):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "wait"}}]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert summary(ask(server, parallel_tool_calls=False, **fields))[2] == CALLS[1:]
    assert "book" not in prompt_of(server, tokenizer, QUESTION, **fields)
    status, text = server.request(CHAT, {"messages": QUESTION, **fields, "tools": TOOLS[:1]})
    assert (status, "allowed_tools.tools[0].function.name" in text) == (400, True)


def test_a_required_or_named_call_fits_its_schema(server):
    named = {"type": "function", "function": {"name": "book"}}
    required = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    for fields, reason in [
        ({"tools": TOOLS, "tool_choice": named}, "stop"),
        (required, "tool_calls"),
    ]:
        _, content, ((name, arguments),), finish_reason = summary(ask(server, **fields))
        assert (content, name, finish_reason) == ("", "book", reason)
        assert arguments["to"] in ("oslo", "são paulo")
        assert isinstance(arguments["back"], bool)


def test_a_forced_call_is_made_though_the_model_would_end_in_its_reasoning(server, tokenizer):
    bias = {tokenizer.eos_token_id: 100, tokenizer.convert_tokens_to_ids("</think>"): 50}
    fields = {"tools": TOOLS[1:], "tool_choice": "required", "logit_bias": bias}
    assert summary(ask(server, **fields, **opening("<think>"))) == ("", "", CALLS[1:], "tool_calls")


def test_a_constrained_answer_is_given_though_the_model_would_end_in_its_reasoning(
    server, tokenizer
):
    bias = {tokenizer.eos_token_id: 100, tokenizer.convert_tokens_to_ids("</think>"): 50}
    choice = ask(server, logit_bias=bias, **opening("<think>"), **saying("Yes"))
    assert summary(choice) == ("", "Yes", [], "stop")


def test_with_tools_and_a_schema_the_model_may_call_or_answer(server, tokenizer):
    answer = {"a": "use <tool_call>{'name': 'wait'}</tool_call> here"}
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": answer}}}
    fields = {"tools": TOOLS[1:], "response_format": schema, "parallel_tool_calls": False}

    def reply(first):
        bias = {tokenizer.convert_tokens_to_ids(first): 100}
        return summary(ask(server, logit_bias=bias, **fields))[1:]

    assert reply("<") == ("", CALLS[1:], "tool_calls")
    content, *rest = reply("{")
    assert (json.loads(content), *rest) == (answer, [], "stop")


def test_blank_lines_after_the_prompts_marker_are_dropped(server, tokenizer):
    fields = {"logit_bias": {tokenizer.encode("\n")[0]: 100}, "max_tokens": 2}
    assert summary(ask(server, **fields))[1] == ""
    assert summary(ask(server, **fields, **opening("<think></think>\n")))[1] == "\n\n"
    assert summary(ask(server, **saying("\nYes")))[1] == "\nYes"


def test_a_tool_may_return_nothing(server, tokenizer):
    null, empty = (
        prompt_of(server, tokenizer, [*HISTORY[:-1], {**HISTORY[-1], "content": content}])
        for content in (None, "")
    )
    assert null == empty


def test_reasoning_that_the_prompt_opened_is_free_and_is_not_content(server, tokenizer):
    fields = {"max_tokens": 30, "ignore_eos": True, **opening("<think>"), **saying("Yes")}
    fields["logit_bias"] = {tokenizer.convert_tokens_to_ids("</think>"): -100}
    choice = ask(server, **fields)
    assert len(choice.message.reasoning) > 10
    assert (choice.message.content, choice.finish_reason) == (None, "length")
    assert summary(ask(server, include_reasoning=False, **fields)) == ("", "", [], "length")


def test_a_model_that_may_reason_is_constrained_whether_or_not_it_does(server, tokenizer):
    def reply(favourite):
        bias = {tokenizer.convert_tokens_to_ids(favourite): 100}
        return summary(ask(server, logit_bias=bias, max_tokens=20, **opening(""), **saying("Yes")))

    assert reply("Y") == ("", "Yes", [], "stop")
    reasoning, content, _, finish_reason = reply("<")
    assert (set(reasoning), content, finish_reason) == ({"<"}, "", "length")


def test_calls_follow_reasoning_over_http_and_grpc(server, tokenizer):
    favourites = tokenizer.convert_tokens_to_ids([*"abcdefgh", "</think>"])
    sampling = {"logit_bias": {str(token): 100 for token in favourites}, "temperature": 5}
    text = "Sure." + CALLING
    choice = ask(server, tools=TOOLS, **sampling, **opening("<think>"), **saying(text))
    reasoning, *rest = summary(choice)
    assert re.fullmatch("[a-h]+", reasoning)
    assert rest == ["Sure.", CALLS, "tool_calls"]

    book = {"name": "book", "description": "Go", "parameters_json": json.dumps(TRIP)}
    chat = {"messages": QUESTION, "tools": [book, {"name": "wait"}]}
    chat["template_variables_json"] = '{"opening": "<think>"}'
    request = {"chat": chat, "constraint": {"choice": {"texts": [text]}}}
    request["sampling"] = {"seed": 1, **sampling}
    replies = list(GrpcClient(server).call(GENERATE, request))
    pieces = [piece for reply in replies for piece in reply.tool_calls]

    def arguments_of(index):
        return json.loads("".join(piece.arguments for piece in pieces if piece.index == index))

    assert "".join(reply.reasoning for reply in replies) == reasoning
    assert "".join(reply.text for reply in replies) == "Sure."
    assert [(piece.name, arguments_of(piece.index)) for piece in pieces if piece.id] == CALLS


def test_a_call_loses_nothing_when_drafts_bring_many_tokens_at_once(conclave, model):
    call = (
        "<tool_call>\n<function=book>\n<parameter=to>\nsão paulo\n</parameter>\n"
        "<parameter=back>\ntrue\n</parameter>\n</function>\n</tool_call>"
    )
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 7})
    server = conclave.serve(
        model, "--tool-call-parser", "qwen3_coder", "--speculative-config", drafts
    )
    choice = ask(server, [{"role": "user", "content": call}], tools=TOOLS, **saying(call * 2))
    assert summary(choice) == ("", "", CALLS[:1] * 2, "tool_calls")
    assert server.metric("spec_decode_num_accepted_tokens_total") > 50


ONE = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
LITERAL = '{"a": 1}'
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": LITERAL}}
KINDS = {
    "json": ONE,
    "regex": r'\{"a": 1\}',
    "choice": [LITERAL],
    "grammar": f"root ::= {json.dumps(LITERAL)}",
}
SPELLINGS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "one", "schema": ONE}}},
    {"response_format": TAG},
    {"response_format": {"type": "text"}, "structured_outputs": {"json": json.dumps(ONE)}},
    {"structured_outputs": {"structural_tag": json.dumps(TAG), "json_object": False}},
    *({"structured_outputs": {kind: value}} for kind, value in KINDS.items()),
    *({f"guided_{kind}": value} for kind, value in KINDS.items()),
    {"json_schema": json.dumps(ONE)},
    {"regex": KINDS["regex"]},
    {"ebnf": KINDS["grammar"]},
]


def test_every_spelling_of_a_constraint_is_obeyed(server):
    for fields in SPELLINGS:
        choice = server.complete("a", max_tokens=500, ignore_eos=False, **fields)
        assert json.loads(choice["text"]) == {"a": 1}, fields
    for fields in (
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"json_object": True}},
    ):
        assert server.complete("a", max_tokens=1, **fields)["text"].startswith("{")


def test_openai_parses_a_reply_into_its_model(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    chat = openai_client(server).chat.completions
    reply = chat.parse(model="", messages=QUESTION, response_format=Verdict, n=2, seed=1)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Verdict] * 2
    with pytest.raises(openai.BadRequestError):
        ask(server, structured_outputs={"regex": "("})
