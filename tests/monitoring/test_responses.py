"""The counts of responses, against what the clients saw."""

import contextlib
import http.client
import signal
from collections import Counter

import grpc
import pytest

from tests.monitoring.exposition import Scrape, ServerWithKey
from tests.serving.grpc_client import GENERATE, GrpcClient
from tests.serving.harness import CHAT, COMPLETIONS, Server, completion, wait_until
from tests.serving.manual_cluster import start_coordinator, start_worker

HTTP = "conclave_http_responses_total"
GRPC = "conclave_grpc_responses_total"
WITH_KEY = [("authorization", f"Bearer {ServerWithKey.KEY}")]
BEARER = f"Authorization: Bearer {ServerWithKey.KEY}\r\n"
ENDLESS = completion([5], max_tokens=100_000)


def counts(server, name, labels=("route", "code")):
    samples = Scrape(server).select(name)
    return {tuple(s.labels[label] for label in labels): s.value for s in samples if s.value}


def status_of(server, text):
    with server.connect() as connection, http.client.HTTPResponse(connection) as response:
        connection.sendall(text.encode())
        response.begin()
        return response.status


@pytest.fixture
def narrow(conclave, model):
    """Runs one request, and lets one more wait."""
    flags = ("--max-num-seqs", 1, "--max-queued-requests", 1, "--client-timeout-seconds", 2)
    return ServerWithKey(conclave.start_serving(model, *flags, "--api-key", ServerWithKey.KEY))


@contextlib.contextmanager
def filled(server):
    with server.send(COMPLETIONS, ENDLESS):
        wait_until(lambda: server.metric("num_requests_running") == 1)
        with server.send(COMPLETIONS, ENDLESS):
            wait_until(lambda: server.metric("num_requests_waiting_by_reason", reason="capacity"))
            yield
    server.wait_until_idle()


def test_http_responses_are_counted_by_route_and_status(narrow):
    # increase() misses the first event of a counter that does not start at 0.
    assert Scrape(narrow).by("code", HTTP, route=CHAT) == {200: 0, 429: 0, 503: 0}
    narrow.complete([5])
    assert list(narrow.stream([5]))
    assert narrow.request(COMPLETIONS, b"{")[0] == 400
    assert narrow.request(CHAT, {}, headers={})[0] == 401
    assert narrow.request(CHAT)[0] == 405
    assert narrow.request("/v1/models/other")[0] == 404
    for length, status in ((1 << 30, 413), (9, 408)):
        head = f"POST /tokenize HTTP/1.1\r\n{BEARER}Content-Length: {length}\r\n\r\n"
        assert status_of(narrow, head) == status
    with filled(narrow):
        assert narrow.request(COMPLETIONS, ENDLESS)[0] == 429
    assert narrow.request("/health")[0] == 200

    assert counts(narrow, HTTP) == {
        (COMPLETIONS, "200"): 2,
        (COMPLETIONS, "400"): 1,
        (COMPLETIONS, "429"): 1,
        (COMPLETIONS, "499"): 2,
        (CHAT, "401"): 1,
        (CHAT, "405"): 1,
        ("/v1/models/{model}", "404"): 1,
        ("/tokenize", "413"): 1,
        ("/tokenize", "408"): 1,
    }
    assert counts(narrow, "http_requests_total", ("handler", "method", "status")) == {
        (COMPLETIONS, "POST", "2xx"): 2,
        (COMPLETIONS, "POST", "4xx"): 4,
        (CHAT, "POST", "4xx"): 1,
        (CHAT, "GET", "4xx"): 1,
        ("/v1/models/{model}", "GET", "4xx"): 1,
        ("/tokenize", "POST", "4xx"): 2,
    }


def test_a_clients_path_or_method_makes_no_series(conclave, model):
    server = conclave.serve(model)
    channel = GrpcClient(server).channel
    for letter in "ABC":
        assert status_of(server, f"{letter} /{letter}?{letter} HTTP/1.1\r\n\r\n") == 404
        assert status_of(server, f"{letter} {CHAT} HTTP/1.1\r\n\r\n") == 405
        assert status_of(server, f"\0{letter}\r\n\r\n") == 400
        with pytest.raises(grpc.RpcError):
            channel.unary_unary(f"/conclave.v1.Inference/{letter}")(b"")
    assert counts(server, "http_requests_total", ("handler", "method")) == {
        ("none", "other"): 6,
        (CHAT, "other"): 3,
    }
    assert counts(server, GRPC) == {("none", "UNIMPLEMENTED"): 3}


def test_grpc_calls_are_counted_under_the_code_that_their_client_saw(narrow):
    client, seen = GrpcClient(narrow), Counter()
    short = {"text": "a", "sampling": {"max_tokens": 2}}
    endless = {"text": "a", "sampling": {"ignore_eos": True}}

    def call(request, method=GENERATE, metadata=WITH_KEY, cancel=False, **options):
        replies = client.call(method, request, metadata=metadata, **options)
        with contextlib.suppress(grpc.RpcError):
            for _ in replies:
                if cancel:
                    replies.cancel()
        seen[f"/{method}", replies.code().name] += 1
        return replies.code().name

    # The later trailers are compressed against the earlier.
    for _ in range(3):
        assert call(short) == "OK"
        assert call({**short, "model": "other"}) == "NOT_FOUND"
    assert call({}, "vllm.grpc.engine.VllmEngine/Generate") == "INVALID_ARGUMENT"
    assert call(short, metadata=None) == "UNAUTHENTICATED"
    assert call({"text": "a" * (32 << 20)}) == "RESOURCE_EXHAUSTED"
    assert call(short, metadata=[*WITH_KEY, ("cookie", "a" * 70_000)]) == "RESOURCE_EXHAUSTED"
    assert call(b"\xff") == "INTERNAL"
    assert call(endless, cancel=True) == "CANCELLED"
    narrow.wait_until_idle()
    assert call(endless, timeout=0.5) == "DEADLINE_EXCEEDED"
    narrow.wait_until_idle()
    with filled(narrow):
        assert call(short) == "RESOURCE_EXHAUSTED"
    assert client.call("grpc.health.v1.Health/Check", {}).status
    assert counts(narrow, GRPC) == seen


def test_a_stream_that_fails_late_counts_under_its_errors_status(conclave, model):
    program, port = start_coordinator(conclave, model, "--recovery-timeout-seconds", 1, ranks=1)
    worker = start_worker(conclave, port)
    server = Server(program)
    events = server.stream([5], max_tokens=100_000)
    next(events)
    worker.process.send_signal(signal.SIGKILL)
    assert list(events)[-1]["error"]["code"] == 503
    assert counts(server, HTTP) == {(COMPLETIONS, "503"): 1}
    assert counts(server, "http_requests_total", ("status",)) == {("2xx",): 1}


def test_the_buckets_are_spelled_as_vllms_and_end_at_the_context(conclave, model):
    scrape = Scrape(conclave.serve(model, "--max-model-len", 300, "--request-memory-mib", 512))

    def bounds(name):
        return " ".join(sample.labels["le"] for sample in scrape.select(f"vllm:{name}_bucket"))

    assert bounds("request_prompt_tokens") == "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 +Inf"
    assert bounds("time_to_first_token_seconds").startswith("0.001 0.005 0.01 0.02 0.04 0.06 0.08")
    assert bounds("inter_token_latency_seconds").startswith("0.01 0.025 0.05 0.075 0.1 0.15")
    assert bounds("e2e_request_latency_seconds").endswith(" 480.0 960.0 1920.0 7680.0 +Inf")
    assert scrape.value("conclave_request_memory_limit_bytes") == 512 << 20
