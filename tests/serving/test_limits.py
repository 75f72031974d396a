"""Clients that are too many, too slow or too large. test_http.py has the sizes of HTTP requests."""

import contextlib
import http.client
import json
import resource
import select
import signal
import socket
import time

import grpc
import psutil
import pytest
from google.protobuf import message_factory

from tests.serving import http2
from tests.serving.grpc_client import GENERATE, GrpcClient
from tests.serving.harness import (
    ANY_PORTS,
    COMPLETIONS,
    PATIENCE_SECONDS,
    Server,
    completion,
    streamed_tokens,
    wait_until,
)
from tests.serving.manual_cluster import start_coordinator, start_worker
from tests.serving.pressure import bystander, cap_memory, held_bytes

MIB = 1 << 20
GET_CLUSTER = "conclave.v1.Inference/GetCluster"
# gRPC would otherwise take megabytes on the behalf of a client that reads nothing.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]


@pytest.fixture
def sockets():
    with contextlib.ExitStack() as stack:

        def dial(port, data=b""):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(PATIENCE_SECONDS)
            connection.connect(("127.0.0.1", port))
            connection.sendall(data)
            return connection

        yield dial


def post(path, body, length=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nContent-Length: {length or len(data)}\r\n\r\n".encode() + data


def response_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response


def ask(connection, request=b"GET /live HTTP/1.1\r\n\r\n"):
    connection.sendall(request)
    return response_on(connection)


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(MIB), b""))


def was_reset(connection):
    """Without reading from it."""
    poller = select.poll()
    poller.register(connection, select.POLLERR)
    return bool(poller.poll(0))


def code_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name


def test_the_size_of_a_grpc_call(server):
    client = GrpcClient(server)
    too_long = {"text": "a" * 32 * MIB}
    assert code_of(lambda: list(client.call(GENERATE, too_long))) == "RESOURCE_EXHAUSTED"
    assert client.call(GET_CLUSTER, {}, metadata=[("cookie", "a" * 60_000)]).serving
    too_much = [("cookie", "a" * 70_000)]
    assert code_of(lambda: client.call(GET_CLUSTER, {}, metadata=too_much)) == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("start", [b"1;", b"0\r\nTrailer: "], ids=["extension", "trailer"])
def test_the_framing_of_a_chunked_body_cannot_run_on(server, sockets, start):
    head = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert response_on(sockets(server.port, head + start + b"a" * 200_000)).status == 431


def test_idle_and_slow_clients_are_timed_out(conclave, model, sockets):
    server = conclave.serve(model, "--client-timeout-seconds", 2)
    idle, kept_alive = sockets(server.port), sockets(server.port)
    assert ask(kept_alive).status == 200
    slow_body = sockets(server.port, post(COMPLETIONS, b"{", length=100))
    # Each response is some 10 kB, so together they are more than the kernel will hold.
    not_reading = sockets(server.port, b"GET /metrics HTTP/1.1\r\n\r\n" * 1000)
    silent_grpc, idle_grpc = (sockets(server.grpc_port, data) for data in (b"", http2.GREETING))
    sampling = {"ignore_eos": True, "logprobs": 2}
    client = GrpcClient(server, options=SMALL_WINDOW)
    stalled_call = client.call(GENERATE, {"text": "a", "sampling": sampling})
    patient_call = GrpcClient(server).call(
        "vllm.grpc.engine.VllmEngine/Generate",
        {"text": "a", "sampling_params": {"ignore_eos": True}},
    )
    patient = sockets(server.port, post(COMPLETIONS, completion([5], max_tokens=100_000)))

    dribbling = sockets(server.port, b"GET /live HTTP/1.1\r\nCookie: ")
    wait_until(lambda: select.select([dribbling], [], [], 0)[0] or not dribbling.send(b"a"))
    assert response_on(dribbling).status == response_on(slow_body).status == 408
    assert read_to_end(idle) == read_to_end(kept_alive) == b""
    wait_until(lambda: was_reset(not_reading))
    wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 1)
    assert code_of(lambda: list(stalled_call)) == "CANCELLED"
    read_to_end(silent_grpc)
    assert http2.GOAWAY in http2.kinds_of_frames(read_to_end(idle_grpc))
    # Waiting for the model is no fault of the client's.
    assert not select.select([patient], [], [], 0)[0]
    assert patient_call.is_active()
    wait_until(lambda: server.metric("num_requests_running") == 2)


def test_a_stream_that_waits_long_is_kept_alive_with_comments(conclave, model, sockets):
    server = conclave.serve(model, "--client-timeout-seconds", 1, "--max-num-seqs", 1)
    expected = server.complete([5])["token_ids"]
    assert server.request(COMPLETIONS, completion([5], stream=True, max_tokens=10**9))[0] == 400
    ahead = sockets(server.port, post(COMPLETIONS, completion([5], max_tokens=100_000)))
    wait_until(lambda: server.metric("num_requests_running") == 1)
    with server.send(COMPLETIONS, completion([5], stream=True)) as connection:
        response = connection.getresponse()
        assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        assert not select.select([ahead], [], [], 0)[0]
        ahead.close()
        *events, last = (line[6:] for line in response if line.startswith(b"data: "))
    assert (streamed_tokens(map(json.loads, events)), last) == (expected, b"[DONE]\n")


def test_an_error_after_a_long_wait_ends_the_stream_as_an_event(conclave, model):
    flags = ("--client-timeout-seconds", 1)
    program, port = start_coordinator(conclave, model, *flags, ranks=1)
    worker = start_worker(conclave, port)
    server = Server(program)
    worker.process.suspend()
    with server.send(COMPLETIONS, completion([5], stream=True)) as connection:
        response = connection.getresponse()
        program.process.send_signal(signal.SIGINT)
        error, last = (line[6:] for line in response if line.startswith(b"data: "))
    assert (json.loads(error)["error"]["code"], last) == (503, b"[DONE]\n")


def test_a_client_that_stops_reading_is_dropped_and_others_are_served(conclave, model, sockets):
    server = conclave.serve(model)
    expected = server.complete("a")["token_ids"]
    flood = {"n": 32, "logprobs": 20, "max_tokens": 100_000, "ignore_eos": True}
    connection = sockets(server.port, post(COMPLETIONS, completion([5], stream=True, **flood)))
    call = GrpcClient(server, options=SMALL_WINDOW).call(GENERATE, {"text": "a", "sampling": flood})

    def all_dropped():
        assert server.complete("a")["token_ids"] == expected
        return server.metric("request_success_total", finished_reason="abort") == 64

    wait_until(all_dropped)
    assert was_reset(connection)
    assert code_of(lambda: list(call)) == "RESOURCE_EXHAUSTED"
    server.wait_until_idle()


@pytest.mark.full
def test_unread_replies_below_the_limit_past_it_and_at_ten_times(conclave, model, sockets):
    server = conclave.serve(model)
    cap_memory(server, 1024 * MIB)
    scored = completion([5] * 900, prompt_logprobs=20, stream=True, max_tokens=1)
    bytes_of_a_choice = len(server.request(COMPLETIONS, scored)[1])

    def leave_unread(size, **fields):
        n = min(size // bytes_of_a_choice, 128)
        return sockets(server.port, post(COMPLETIONS, scored | {"n": n, **fields}))

    with bystander(server):
        within = leave_unread(15 * MIB, max_tokens=50)
        wait_until(lambda: select.select([within], [], [], 0)[0])
        # The kernel takes a few megabytes too.
        for size in (24 * MIB, 160 * MIB):
            past = leave_unread(size, max_tokens=100_000)
            wait_until(lambda past=past: was_reset(past))
        with http.client.HTTPResponse(within) as response:
            response.begin()
            text = response.read()
        assert (len(text) > 13 * MIB, text.endswith(b"data: [DONE]\n\n")) == (True, True)
    wait_until(lambda: held_bytes(server) == 0)


def wide_open_call(server, sampling):
    """Opens a call whose windows are so large that only TCP holds its replies back."""
    described = GrpcClient(server).pool.FindMessageTypeByName("conclave.v1.GenerateRequest")
    request = message_factory.GetMessageClass(described)(text="a", sampling=sampling)
    message, window = request.SerializeToString(), (1 << 30).to_bytes(4)
    return (
        http2.GREETING
        + http2.frame(http2.SETTINGS, payload=http2.INITIAL_WINDOW_SIZE.to_bytes(2) + window)
        + http2.frame(http2.WINDOW_UPDATE, payload=window)
        + http2.opening(GENERATE)
        + http2.frame(http2.DATA, http2.END_STREAM, 1, len(message).to_bytes(5) + message)
    )


def test_a_grpc_client_that_stops_reading_its_socket_is_dropped(conclave, model, sockets):
    server = conclave.serve(model, "--client-timeout-seconds", 1)
    flood = {"n": 32, "logprobs": 20, "max_tokens": 100_000, "ignore_eos": True}
    connection = sockets(server.grpc_port, wide_open_call(server, flood))
    wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 32)
    assert len(read_to_end(connection)) < 16 * MIB


def test_a_draining_server_waits_for_a_late_grpc_reader(conclave, model, sockets):
    server = conclave.serve(model)
    sampling = {"n": 32, "logprobs": 20, "max_tokens": 400, "ignore_eos": True}
    connection = sockets(server.grpc_port, wide_open_call(server, sampling))
    wait_until(lambda: server.metric("request_success_total", finished_reason="length") == 32)
    server.program.process.terminate()
    server.program.wait_for_log("draining")
    replies, trailers = b"", b""
    for kind, flags, _, payload in http2.frames_from(connection):
        replies += payload if kind == http2.DATA else b""
        if kind == http2.HEADERS and flags & http2.END_STREAM:
            trailers = payload
            break
    connection.close()
    assert (len(replies) > MIB, b"grpc-status\x010" in trailers) == (True, True)
    assert server.program.exit_status() == 0


def test_requests_that_are_sent_ahead_wait_outside_the_server(conclave, model, sockets):
    server = conclave.serve(model, "--max-num-seqs", 1)
    endless = post(COMPLETIONS, completion([5], max_tokens=100_000))
    connections = [sockets(server.port, endless) for _ in range(100)]
    wait_until(lambda: server.metric("num_requests_waiting") == 99)
    before = server.program.process.memory_info().rss
    for connection in connections:
        connection.send(post(COMPLETIONS, bytes(MIB)))
    # Each answer takes a turn of the server's loop, in which every connection may read 64 KiB.
    for _ in range(32):
        assert server.request("/live")[0] == 200
    assert server.program.process.memory_info().rss - before < 40 * MIB


@pytest.fixture
def cramped(conclave, model):
    """A server that may open 256 files, once it has raised its limit."""
    flags = (*ANY_PORTS, "--device", "cpu", "--threads", 1)
    return Server(conclave.start("serve", model, *flags, prefix=("prlimit", "--nofile=64:256")))


def test_a_full_server_turns_clients_away_and_keeps_room_for_its_workers(cramped, sockets):
    request = post(COMPLETIONS, completion([5], max_tokens=1))
    admitted = []
    while not ask(connection := sockets(cramped.port)).will_close:
        admitted.append(connection)
    assert 128 < len(admitted) < 192
    assert cramped.request("/health")[0] == 200
    assert response_on(sockets(cramped.port, request)).status == 429
    assert read_to_end(sockets(cramped.grpc_port)) == b""
    assert "turning clients away" in cramped.program.log()

    for _ in range(100):
        sockets(cramped.grpc_port)
        last = sockets(cramped.port)
    read_to_end(last)
    assert cramped.program.process.num_fds() < 220
    cramped.program.process.children()[0].kill()
    cramped.program.wait_for_log("(?s)was lost.*is ready in epoch")
    assert ask(admitted[0], request).status == 200

    for connection in admitted:
        connection.close()
    wait_until(lambda: cramped.program.process.num_fds() < 100)
    assert GrpcClient(cramped).call(GET_CLUSTER, {}).serving


def test_ten_times_too_many_connections_harm_no_open_stream(cramped, sockets):
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    expected = cramped.complete([5], max_tokens=200)["token_ids"]
    cap_memory(cramped, 256 * MIB)
    stream = cramped.stream([5], max_tokens=100_000)
    events = [next(stream)]
    flood = [sockets(port) for port in (cramped.port, cramped.grpc_port) * 960]
    read_to_end(flood[-1])
    assert cramped.program.process.num_fds() < 220
    while len(streamed_tokens(events)) < len(expected):
        events.append(next(stream))
    assert streamed_tokens(events)[: len(expected)] == expected
    for connection in (stream, *flood):
        connection.close()
    wait_until(lambda: cramped.program.process.num_fds() < 100)
    assert cramped.complete([5], max_tokens=200)["token_ids"] == expected


def test_both_ports_outlast_a_want_of_descriptors_without_spinning(cramped, sockets):
    process = cramped.program.process
    process.rlimit(psutil.RLIMIT_NOFILE, (3, 256))
    waiting = sockets(cramped.port, b"GET /live HTTP/1.1\r\n\r\n")
    sockets(cramped.grpc_port)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(process.cpu_times()[:2]) - before < 0.2
    assert not select.select([waiting], [], [], 0)[0]
    process.rlimit(psutil.RLIMIT_NOFILE, (256, 256))
    assert response_on(waiting).status == 200
    assert GrpcClient(cramped).call(GET_CLUSTER, {}).serving


@pytest.mark.full
def test_clients_without_a_key_spend_none_of_the_budget_for_bodies(conclave, model, sockets):
    server = conclave.serve(model, "--api-key", "key")
    padded = json.dumps(completion("a")).encode() + b" " * 31 * MIB
    for path in (COMPLETIONS, "/ping"):
        unfinished = post(path, bytes(31 * MIB), length=32 * MIB)
        for _ in range(34):
            sockets(server.port, unfinished)
        assert server.request(COMPLETIONS, padded, {"Authorization": "Bearer key"})[0] == 200
        assert server.program.process.memory_info().rss < 512 * MIB


@pytest.mark.full
def test_requests_that_wait_for_a_thread_are_limited_and_may_be_abandoned(conclave, model, sockets):
    server = conclave.serve(model)
    text = "the cat sat on a mat. " * 360_000
    request = post("/tokenize", {"prompt": text})
    connections = [sockets(server.port, request) for _ in range(100)]
    answered, _, _ = select.select(connections, [], [], PATIENCE_SECONDS)
    assert 429 in (response_on(connection).status for connection in answered)
    for connection in connections:
        connection.close()
    assert len(server.complete("a")["token_ids"]) == 16

    # A reply may come before the queue is full, and must not be taken for the refusal.
    client = GrpcClient(server, options=[("grpc.max_receive_message_length", -1)])
    described = client.pool.FindMessageTypeByName("conclave.v1.TokenizeRequest")
    message = message_factory.GetMessageClass(described)(text=text).SerializeToString()
    tokenize = client.channel.unary_unary("/conclave.v1.Inference/Tokenize")
    calls = [tokenize.future(message) for _ in range(80)]
    refused = wait_until(lambda: [call for call in calls if call.done() and call.exception()])[0]
    assert refused.code().name == "RESOURCE_EXHAUSTED"
    assert "try again later" in refused.details()
    for call in calls:
        call.cancel()
    assert len(server.complete("a")["token_ids"]) == 16
