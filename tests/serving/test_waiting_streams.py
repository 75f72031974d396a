"""What a stream is sent before its first token. test_limits.py has one that waits in a queue."""

import json
import select

import psutil

from tests.serving.harness import COMPLETIONS, Server, completion, streamed_tokens, wait_until
from tests.serving.manual_cluster import start_coordinator, start_worker

COMMENT = [b": keep-alive\n", b"\n"]


def tokens_in(response):
    lines = (line[6:] for line in response if line.startswith(b"data: {"))
    return streamed_tokens(map(json.loads, lines))


def test_headers_come_early_only_once_a_refusal_is_ruled_out(conclave, model):
    server = conclave.serve(model, "--heartbeat-timeout-seconds", 60)
    expected = server.complete([5])["token_ids"]
    worker = psutil.Process(server.ranks()[0]["pid"])
    worker.suspend()
    constrained = completion([5], stream=True, structured_outputs={"regex": "a+"}, ignore_eos=False)
    with server.send(COMPLETIONS, constrained) as earlier:
        wait_until(lambda: server.metric("num_requests_waiting_by_reason", reason="capacity"))
        with server.send(COMPLETIONS, completion([5], stream=True)) as connection:
            response = connection.getresponse()
            assert (response.status, [response.readline() for _ in COMMENT]) == (200, COMMENT)
            assert server.ranks()[0]["waiting_requests"] == 2
            # Its rank has yet to compile the grammar, and could still refuse it.
            assert not select.select([earlier.sock], [], [], 0)[0]
            assert server.request(COMPLETIONS, completion([10**9], stream=True))[0] == 400
            worker.resume()
            assert tokens_in(response) == expected
        assert earlier.getresponse().status == 200


def test_a_stream_is_kept_alive_through_a_recovery(conclave, model):
    program, port = start_coordinator(conclave, model, "--client-timeout-seconds", 1, ranks=1)
    worker = start_worker(conclave, port)
    server = Server(program)
    with server.send(COMPLETIONS, completion([5], stream=True, max_tokens=100_000)) as connection:
        response = connection.getresponse()
        next(line for line in response if line.startswith(b"data: "))
        worker.kill()
        program.wait_for_log("was lost")
        for _ in range(2):
            assert COMMENT[0] in response
        start_worker(conclave, port)
        event = next(line for line in response if line.startswith(b"data: "))
    assert streamed_tokens([json.loads(event[6:])])
