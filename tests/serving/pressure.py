"""For tests that press on limits: a cap on memory, and a client that must not notice."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.serving.harness import streamed_tokens

MIB = 1 << 20


def cap_memory(server, more_bytes):
    """From now on, a process of the server that takes more than this besides what it has dies."""
    for process in (server.program.process, *server.program.process.children()):
        cap = process.memory_info().data + more_bytes
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))


@contextlib.contextmanager
def bystander(server):
    """Streams one request again and again throughout the block. Each must give the same tokens."""

    def stream():
        return streamed_tokens(server.stream([7, 8, 9], max_tokens=24, temperature=1, seed=1))

    def repeat():
        streams = [stream()]
        while not over.is_set():
            streams.append(stream())
        return streams

    expected, over = stream(), threading.Event()
    assert len(expected) == 24
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            over.set()
        assert [tokens for tokens in running.result() if tokens != expected] == []


def held_bytes(server):
    lines = server.request("/metrics")[1].splitlines()
    (line,) = (line for line in lines if line.startswith("conclave_request_memory_bytes"))
    return float(line.split()[-1])


def compact(body):
    return json.dumps(body, separators=(",", ":")).encode()


def field(number, payload):
    """A string or a message, as protobuf writes it."""
    length, digits = len(payload), []
    while length >= 128:
        digits.append(length % 128 + 128)
        length //= 128
    return bytes([number << 3 | 2, *digits, length]) + payload
