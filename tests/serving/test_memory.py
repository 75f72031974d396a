"""The budget for all that open requests hold, and who is refused when it is full."""

import contextlib
import json
import select

import grpc
import pytest

from tests.serving import http2
from tests.serving.grpc_client import GENERATE, GrpcClient
from tests.serving.harness import CHAT, COMPLETIONS, completion, streamed_tokens, wait_until
from tests.serving.pressure import MIB, bystander, cap_memory, compact, field, held_bytes

BUDGET = 32 * MIB
LARGEST_BODY = BUDGET // 4
VLLM_GENERATE = "vllm.grpc.engine.VllmEngine/Generate"
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def small_server(new_launcher, model):
    with new_launcher() as launcher:
        server = launcher.serve(model, "--request-memory-mib", BUDGET // MIB)
        # Besides the budget, for the stacks of threads that start late.
        cap_memory(server, BUDGET + 256 * MIB)
        yield server


@pytest.fixture
def server(small_server):
    with bystander(small_server):
        yield small_server
    wait_until(lambda: held_bytes(small_server) == 0)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


def respond(server, stack, body):
    return stack.enter_context(server.send(COMPLETIONS, body)).getresponse()


def refusal_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call)
    return caught.value.code().name, caught.value.details()


def test_large_requests_are_told_to_wait_and_leave_room_for_small_ones(server, stack):
    # Each of the two is counted as about 10 MiB.
    large = completion([5] * 2000, prompt_logprobs=20, stream=True, max_tokens=1)
    wide = completion([5], n=128, stream=True, **ENDLESS) | {"prompt": [[5]] * 16}
    responses = [respond(server, stack, wide) for _ in range(4)]
    assert [response.status for response in responses] == [200, 200, 429, 429]
    assert responses[-1].headers["Retry-After"] == "1"
    assert "--request-memory-mib" in json.load(responses[-1])["error"]["message"]
    assert held_bytes(server) > BUDGET / 2
    asked = {"tokens": {"ids": large["prompt"]}, "sampling": {"prompt_logprobs": 20}}
    assert refusal_of(GrpcClient(server).call(GENERATE, asked))[0] == "RESOURCE_EXHAUSTED"
    assert len(GrpcClient(server).generate({"text": "a"}, max_tokens=2, ignore_eos=True)[1]) == 2
    stack.close()
    wait_until(lambda: server.request(COMPLETIONS, large)[0] == 200)


def test_choices_share_their_stop_strings(server):
    stops = [f"{index:04}" * 1024 for index in range(64)]
    reply = server.json(COMPLETIONS, completion(["a", "b"], n=128, max_tokens=1, stop=stops))
    assert len(reply["choices"]) == 256


def test_a_reply_that_outgrows_the_budget_ends_only_its_own_request(server):
    status, text = server.request(COMPLETIONS, completion([5], n=64, logprobs=20, **ENDLESS))
    assert (status, "--request-memory-mib" in text) == (400, True)
    wait_until(lambda: held_bytes(server) < MIB)
    asked = {"text": "a", "sampling_params": {"n": 128, "logprobs": 20, **ENDLESS}}
    code, details = refusal_of(GrpcClient(server).call(VLLM_GENERATE, asked))
    assert (code, "--request-memory-mib" in details) == ("INVALID_ARGUMENT", True)
    wait_until(lambda: server.metric("num_requests_running") <= 1)


def test_a_large_event_keeps_its_place_in_its_stream(server):
    fields = {"echo": True, "logprobs": 20, "max_tokens": 200}
    whole = server.complete([5] * 400, **fields)
    events = list(server.stream([5] * 400, **fields))
    assert streamed_tokens(events) == whole["token_ids"]
    scores = [event["choices"][0]["logprobs"] for event in events]
    for column in ("token_logprobs", "text_offset"):
        assert [value for piece in scores for value in piece[column]] == whole["logprobs"][column]


def test_large_grpc_replies_arrive_whole_and_in_order(server):
    client = GrpcClient(server)
    sampling = {"temperature": 0, "ignore_eos": True, "max_tokens": 200, "prompt_logprobs": 20}
    replies = list(client.call(GENERATE, {"tokens": {"ids": [5] * 400}, "sampling": sampling}))
    assert len(replies[0].prompt_logprobs) == 399
    tokens = [token for reply in replies for token in reply.token_ids]
    assert tokens == server.complete([5] * 400, max_tokens=200)["token_ids"]
    text = "a b " * 30_000
    reply = client.call("conclave.v1.Inference/Tokenize", {"text": text})
    assert list(reply.token_ids) == server.json("/tokenize", {"prompt": text})["tokens"]


def announce(server, stack, size):
    connection = stack.enter_context(server.connect())
    connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: {size}\r\n\r\n".encode())
    return connection


def stall(server, stack, size):
    connection = announce(server, stack, size + 1)
    connection.sendall(bytes(size))
    return connection


def post_padded(server, size, piece=None):
    """Sends a body of `size` bytes, in chunks of `piece` if that is given."""
    body = compact(completion("a")).ljust(size)
    if piece is None:
        return server.request(COMPLETIONS, body)
    parts = [body[start : start + piece] for start in range(0, size, piece)] + [b""]
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts)
    return server.request(COMPLETIONS, chunks, {"Transfer-Encoding": "chunked"})


@pytest.mark.parametrize("size", [BUDGET // 20, 50_000], ids=["large", "small"])
def test_unfinished_bodies_give_way_to_new_ones(server, stack, size):
    stalled = [stall(server, stack, size) for _ in range(2 * BUDGET // 3 // size)]
    assert post_padded(server, 6 * MIB)[0] == 200
    assert stalled[0].recv(1000).startswith(b"HTTP/1.1 429")
    assert post_padded(server, LARGEST_BODY + MIB)[0] == 413


@pytest.mark.parametrize("piece", [None, 5_000, 40_000, MIB])
def test_only_its_size_decides_whether_a_body_is_too_large(server, stack, piece):
    spared = [stall(server, stack, 50_000) for _ in range(3)]
    assert post_padded(server, LARGEST_BODY, piece)[0] == 200
    status, text = post_padded(server, LARGEST_BODY + 1, piece)
    assert (status, "--request-memory-mib" in text) == (413, True)
    assert not select.select(spared, [], [], 0)[0]


def test_what_can_never_fit_is_refused_as_it_is_announced(server, stack):
    assert announce(server, stack, LARGEST_BODY + 1).recv(1000).startswith(b"HTTP/1.1 413")
    connection = stack.enter_context(server.dial((server.host, server.grpc_port)))
    wait_until(http2.UnfinishedCall(connection, GENERATE, announced=LARGEST_BODY + 1).was_ended, 10)


def test_a_body_that_can_never_fit_costs_no_other_its_place(server, stack):
    earlier = stall(server, stack, MIB)
    assert post_padded(server, LARGEST_BODY + 1)[0] == 413
    assert not select.select([earlier], [], [], 0)[0]


def test_only_its_size_decides_whether_a_grpc_message_is_too_large(server):
    def tokenize(size):
        message = field(1, b"a") + field(15, bytes(size - 8))
        assert len(message) == size
        return GrpcClient(server).call("conclave.v1.Inference/Tokenize", message)

    assert tokenize(LARGEST_BODY).token_ids
    with pytest.raises(grpc.RpcError, match="a quarter of the server's --request-memory-mib"):
        tokenize(LARGEST_BODY + 1)


def test_a_body_that_is_only_announced_holds_next_to_nothing(server, stack):
    silent = [announce(server, stack, 4 * MIB) for _ in range(100)]
    assert post_padded(server, 6 * MIB)[0] == 200
    assert held_bytes(server) < MIB
    assert not select.select(silent, [], [], 0)[0]


def test_unfinished_grpc_messages_give_way_and_no_running_call_is_cut(server, stack):
    client = GrpcClient(server)
    running = client.call(GENERATE, {"text": "a", "sampling": ENDLESS})
    stack.callback(running.cancel)
    next(running)
    stalled = []
    for _ in range(20):
        connection = stack.enter_context(server.dial((server.host, server.grpc_port)))
        stalled.append(http2.UnfinishedCall(connection, GENERATE, announced=4 * MIB))
        stalled[-1].send(2 * MIB)
    padded = field(1, b"a") + field(15, bytes(5 * MIB))
    assert client.call("conclave.v1.Inference/Tokenize", padded).token_ids
    wait_until(stalled[0].was_ended)
    assert running.is_active()


def test_a_small_compressed_message_cannot_inflate_past_the_budget(server):
    with grpc.insecure_channel(server.grpc_address, compression=grpc.Compression.Gzip) as channel:
        call = channel.unary_stream("/conclave.v1.Inference/Tokenize")
        assert len(list(call(field(1, b"a" * 5000)))) == 1
        assert refusal_of(call(field(1, bytes(40 * MIB))))[0] == "RESOURCE_EXHAUSTED"


SIZE = 6 * MIB


def many(item):
    return b",".join([item] * (SIZE // (len(item) + 1)))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, b'{"prompt":[%s]}' % many(b"[]")),
        (COMPLETIONS, b'{"prompt":"a","stop":[%s]}' % many(b'""')),
        (COMPLETIONS, b'{"unknown":[%s]}' % many(b'{"":[[]]}')),
        (COMPLETIONS, b'{"prompt":[%s' % many(b"[\n]")),
        (CHAT, b'{"messages":[%s]}' % many(b'{"role":"tool"}')),
        (CHAT, b'{"messages":[{"role":"user","content":[%s]}]}' % many(b'""')),
    ],
    ids=["prompts", "stops", "unknown", "unclosed", "messages", "parts"],
)
def test_a_body_of_many_values_is_refused_for_its_own_fault(server, path, body):
    """As a tree, each would take several times the budget."""
    status, text = server.request(path, body)
    assert (status, "--request-memory-mib" in text) == (400, False), text


def test_calls_of_many_choices_do_not_fill_the_queue_for_single_ones(conclave, model, stack):
    server = conclave.serve(model, "--max-num-seqs", 1, "--max-queued-requests", 8)

    def ask(n):
        return respond(server, stack, completion([5], n=n, stream=True, **ENDLESS))

    assert ask(8).status == 200
    wait_until(lambda: server.metric("num_requests_running"))
    assert [ask(n).status for n in (80, 2, 1)] == [200, 429, 200]
    assert ask(2).headers["Retry-After"] == "1"
    assert [ask(1).status for _ in range(2)] == [200, 429]
