"""Bad requests, the corners of HTTP, and clients that hang up."""

import contextlib
import http.client
import json
import time

import pytest

from tests.serving.harness import (
    CHAT,
    COMPLETIONS,
    QUESTION,
    completion,
    random_tokens,
    wait_until,
)

CONTEXT = 1 << 17
BODY = json.dumps(completion([5, 6], max_tokens=3)).encode()

# Each has words that its error must contain.
BAD_COMPLETIONS = [
    (b"", "JSON"),
    (b'{"prompt": "a"', "JSON"),
    (b'{"prompt": "\xff"}', "JSON"),
    (b'{"prompt": "\\ud800"}', "JSON"),
    (b'{"prompt": "a", "temperature": 1e999}', "JSON"),
    (b"[" * 100_000, "JSON"),
    ([], "object"),
    ({}, "prompt is required"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": 5}, "prompt must be"),
    ({"prompt": [1, "a"]}, "prompt[1]"),
    ({"prompt": [331]}, "0 to 330"),
    ({"prompt": [2**32]}, "32-bit"),
    ({"prompt": ["a", 5]}, "prompt[1]"),
    ({"prompt": ["a", ""]}, "prompt[1]: the prompt is empty"),
    ({"prompt": ["a"] * 17, "n": 128}, "2048 choices"),
    ({"prompt": [[5] * 100_000] * 3, "n": 128}, "128 MiB"),
    ({"prompt": "a", "regex": "a", "guided_choice": ["a"]}, "another constraint"),
    ({"prompt": [5] * CONTEXT}, "maximum context length"),
    *(
        ({"prompt": "a", field: value}, field)
        for field, values in {
            "max_tokens": [0, -1, 1.5, "5", CONTEXT, 2**31 - 1],
            "min_tokens": [-1, 17],
            "temperature": [-1, "hot", 1e300],
            "top_p": [0, 1.1],
            "top_k": [-2],
            "min_p": [2],
            "repetition_penalty": [0],
            "presence_penalty": [3],
            "frequency_penalty": [-3],
            "seed": [2**64],
            "logprobs": [21, -1, True],
            "prompt_logprobs": [21],
            "logit_bias": [{"x": 1}, {"331": 1}, {"1": "a"}, [1]],
            "stop": ["", [1], 1, ["a"] * 65],
            "stop_token_ids": [[331], 5],
            "stream": ["yes"],
            "stream_options": [1],
            "n": [0, 129, 10**9],
            "echo": [1],
            "truncate_prompt_tokens": [0, -2],
            "request_id": ["a" * 257],
            "response_format": ["json", {}, {"type": "xml"}, {"type": "json_schema"}],
            "structured_outputs": [{"choice": "a"}, {"json": 5}, {"whitespace_pattern": " "}],
            "stream_reasoning": [False],
            "verbosity": ["low"],
            "tools": [[{}]],
            "best_of": [2],
            "suffix": ["b"],
            "bad_words": [[1], [""]],
            "cache_salt": ["", ["a"]],
        }.items()
        for value in values
    ),
]
CAPTION = {"type": "text", "text": "What is this?"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
BAD_CHATS = [
    ({}, "messages is required"),
    ({"messages": []}, "messages is empty"),
    ({"messages": ["hello"]}, "messages[0]"),
    ({"messages": [{"content": "a"}]}, "role"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (
        {"messages": [{"role": "user", "content": [CAPTION, IMAGE]}]},
        'content[1].type must be "text": images',
    ),
    ({"messages": QUESTION, "top_logprobs": 2}, "needs logprobs"),
    ({"messages": [{"role": "user", "contents": "hi"}]}, "messages[0].content is required"),
    ({"messages": [{"role": "user", "content": "a" * (5 << 20)}]}, "has over 5242880 bytes"),
    ({"messages": QUESTION, "chat_template_kwargs": []}, "chat_template_kwargs"),
    ({"messages": QUESTION, "structured_outputs": {"jsn": {}}}, "structured_outputs.jsn"),
    ({"messages": QUESTION, "thinking": {"type": "auto"}}, "thinking.type"),
    ({"messages": QUESTION, "thinking": {"type": "enabled", "budget_tokens": []}}, "budget_tokens"),
    ({"messages": QUESTION, "echo": True}, "echo is not supported"),
    ({"messages": QUESTION, "functions": [{"name": "f"}]}, "functions is not supported"),
    ({"messages": QUESTION, "tools": [{"type": "web_search"}]}, "tools[0].type"),
    ({"messages": QUESTION, "tools": [{"function": {}}]}, "tools[0].function.name is required"),
    ({"messages": QUESTION, "tools": TOOLS}, "--tool-call-parser"),
    ({"messages": QUESTION, "tool_choice": "required"}, "tool_choice needs tools"),
    ({"messages": QUESTION, "tool_choice": "any"}, "tool_choice must be"),
    ({"messages": QUESTION, "tools": TOOLS, "tool_choice": {"function": {"name": "go"}}}, "go"),
    ({"messages": QUESTION, "tools": TOOLS, "tool_choice": "required", "regex": "a"}, "another"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls[0].function"),
    (
        {"messages": QUESTION, "continue_final_message": True, "add_generation_prompt": True},
        "cannot be combined",
    ),
]


@pytest.fixture
def _bystander(server):
    """A request that runs throughout the test, and must still be running after it."""
    with contextlib.closing(server.stream("a", max_tokens=CONTEXT - 1)) as events:
        next(events)
        yield
        assert server.metric("num_requests_running") >= 1
    assert server.metric("request_success_total", finished_reason="error") == 0


def head(*fields, path=COMPLETIONS, version="1.1"):
    return "\r\n".join([f"POST {path} HTTP/{version}", "Host: test", *fields, "", ""]).encode()


def raw_request(body=BODY, **options):
    return head(f"Content-Length: {len(body)}", **options) + body


def read_response(reader):
    status = int(reader.readline().split()[1])
    length = int(http.client.parse_headers(reader).get("Content-Length", 0))
    return status, reader.read(length)


@pytest.fixture
def wire(server, _bystander):
    """A connection's socket, and a reader of it."""
    with server.connect() as connection, connection.makefile("rb") as reader:
        yield connection, reader


@pytest.mark.usefixtures("_bystander")
@pytest.mark.parametrize(
    ("path", "cases"), [(COMPLETIONS, BAD_COMPLETIONS), (CHAT, BAD_CHATS)], ids=["text", "chat"]
)
def test_a_bad_body_is_told_what_is_wrong(server, path, cases):
    replies = [(words, *server.request(path, body)) for body, words in cases]
    assert not [
        (words, status, text)
        for words, status, text in replies
        if status != 400 or words not in json.loads(text)["error"]["message"]
    ]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETIONS, {"prompt": "a", "top_p": 2}, "top_p"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "regex": "("}, "response_format"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (CHAT, {"messages": QUESTION, "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, b"{", None),
    ],
)
def test_an_error_has_vllms_shape_and_names_the_field(server, path, body, field):
    error = json.loads(server.request(path, body)[1])["error"]
    assert error.pop("message")
    assert error == {"type": "BadRequestError", "param": field, "code": 400}


def test_routes_and_methods(server):
    assert server.request("/health?probe=1")[0] == 200
    assert server.request("/v1/nothing")[0] == 404
    assert server.request(COMPLETIONS)[0] == 405


def test_the_routes_that_other_servers_are_probed_at(server, conclave):
    assert server.request("/health_generate") == (200, "")
    assert server.request("/ping") == server.request("/ping", b"") == (200, "")
    assert server.json("/version") == {"version": conclave.run("--version").stdout.split()[1]}


def test_a_connection_is_kept_alive_and_pipelined_requests_are_answered_in_order(wire):
    connection, reader = wire
    connection.sendall(raw_request())
    assert read_response(reader)[0] == 200
    connection.sendall(raw_request() + raw_request(b"{") + raw_request(path="/x") + raw_request())
    assert [read_response(reader)[0] for _ in range(4)] == [200, 400, 404, 200]


def test_a_request_may_arrive_while_the_one_before_it_is_running(server, wire):
    connection, reader = wire
    connection.sendall(raw_request(json.dumps(completion([5], max_tokens=100)).encode()))
    assert server.request("/health")[0] == 200
    connection.sendall(raw_request(BODY + b" " * (2 << 20)))
    replies = [json.loads(read_response(reader)[1]) for _ in range(2)]
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [100, 3]


def test_a_chunked_body_may_wait_for_100_continue(wire):
    connection, reader = wire
    connection.sendall(head("Expect: 100-continue", "Transfer-Encoding: chunked"))
    assert read_response(reader)[0] == 100
    connection.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY))
    status, body = read_response(reader)
    assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 3)


def test_an_http_1_0_stream_is_not_chunked_and_ends_by_closing(wire):
    connection, reader = wire
    connection.sendall(raw_request(b'{"prompt": "a", "stream": true}', version="1.0"))
    assert read_response(reader)[0] == 200
    events = reader.read()
    assert events.startswith(b"data: {")
    assert events.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("message", "status"),
    [
        pytest.param(b"\x16\x03\x01 hello\r\n\r\n", 400, id="not-http"),
        pytest.param(head("Content-Length: -1"), 400, id="negative-length"),
        pytest.param(head("Transfer-Encoding: chunked") + b"xyz\r\n", 400, id="bad-chunk"),
        pytest.param(head(f"Content-Length: {1 << 40}"), 413, id="announced-large-body"),
        pytest.param(head(f"Content-Length: {33 << 20}") + bytes(1 << 20), 413, id="large-body"),
        pytest.param(head("Transfer-Encoding: chunked") + b"4000000\r\n", 413, id="large-chunk"),
        pytest.param(head("Cookie: " + "a" * 70_000), 431, id="large-header"),
    ],
)
def test_malformed_http_is_refused_and_the_connection_closed(wire, message, status):
    connection, reader = wire
    connection.sendall(message)
    found, body = read_response(reader)
    assert (found, json.loads(body)["error"]["code"], reader.read()) == (status, status, b"")


@pytest.mark.parametrize("cut", [1, 30, 60])
@pytest.mark.parametrize(("fields", "status"), [(64, 200), (66, 431)])
def test_a_headers_limit_holds_however_it_is_cut(wire, cut, fields, status):
    connection, reader = wire
    lines = [b"X: " + b"a" * 1000 + b"\r\n"] * fields
    connection.sendall(b"GET /live HTTP/1.1\r\n" + b"".join(lines[:cut]))
    time.sleep(0.05)  # so that the server reads it in two parts
    connection.sendall(b"".join(lines[cut:]) + b"\r\n")
    assert read_response(reader)[0] == status


def test_a_client_that_reads_only_after_a_slow_upload_learns_that_it_was_too_large(wire):
    connection, reader = wire
    connection.sendall(head(f"Content-Length: {33 << 20}"))
    time.sleep(6)  # longer than any other connection is seen off for
    connection.sendall(bytes(33 << 20))
    assert read_response(reader)[0] == 413


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_hanging_up_cancels_the_request(conclave, model, phase, stream):
    server = conclave.serve(model, "--max-num-seqs", 1, "--max-num-batched-tokens", 8)
    prompt = random_tokens(100_000 if phase == "prefill" else 5)
    body = completion(prompt, max_tokens=CONTEXT - len(prompt), stream=stream)
    with contextlib.ExitStack() as others:
        if phase == "queued":
            others.enter_context(server.send(COMPLETIONS, body))
            wait_until(lambda: server.metric("num_requests_running") == 1)
        sign = {
            "queued": "num_requests_waiting",
            "prefill": "iteration_tokens_total_count",
            "decode": "generation_tokens_total",
        }[phase]
        with server.send(COMPLETIONS, body):
            wait_until(lambda: server.metric(sign) > 0)
        wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 1)
        wait_until(lambda: server.metric("num_requests_waiting") == 0)
    server.wait_until_idle()
    assert phase != "prefill" or server.metric("generation_tokens_total") == 0


def test_hanging_up_is_noticed_behind_a_pipelined_request(conclave, model):
    server = conclave.serve(model)
    with server.send(COMPLETIONS, completion([5], max_tokens=CONTEXT - 1)) as connection:
        wait_until(lambda: server.metric("num_requests_running") == 1)
        connection.sock.sendall(raw_request())
        assert server.request("/health")[0] == 200
    wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 1)
