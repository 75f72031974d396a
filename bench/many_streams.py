"""Holds many streams open at once, and measures what they cost the coordinator.

The model is tiny and has random weights, so that its worker outruns any real one. The exit status
is 1 if a stream failed, if too few were under way at once, or if a target was missed.
"""

import argparse
import json
import os
import resource
import selectors
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from io import BytesIO
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

from dummy_models import TINY_QWEN3, wordy_model
from server import DEFAULT_BINARY, Server, peak_resident_bytes, processor_seconds, serve

MIB = 1 << 20
MOST_BYTES = 300 * MIB
LEAST_TOKENS_PER_CPU_SECOND = 50_000
PROMPT_TOKENS = 16
SILENCE_SECONDS = 120


def chat_request(tokens: int) -> bytes:
    body = json.dumps(
        {
            "messages": [{"role": "user", "content": "a" * PROMPT_TOKENS}],
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    head = f"POST /v1/chat/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


@dataclass
class Recording:
    """A response as it came, in the shape that http.client reads from."""

    data: bytearray

    def makefile(self, _mode: str) -> BytesIO:
        return BytesIO(self.data)

    def is_whole(self, tokens: int) -> bool:
        response = HTTPResponse(cast(socket.socket, self))
        response.begin()
        events = response.read().split(b"\n\n")[:-1]
        if response.status != 200 or events[-1] != b"data: [DONE]":
            return False
        usage = json.loads(events[-2].removeprefix(b"data: ")).get("usage") or {}
        return usage.get("completion_tokens") == tokens and len(events) >= tokens + 2


@contextmanager
def worker_paused(server: Server) -> Iterator[None]:
    """Otherwise the first streams would run almost alone, and end before the last had begun."""
    (rank,) = server.ranks()
    os.kill(rank["pid"], signal.SIGSTOP)
    try:
        yield
        time.sleep(1)  # for the coordinator to pass the requests on
    finally:
        os.kill(rank["pid"], signal.SIGCONT)


def record_streams(server: Server, count: int, request: bytes) -> tuple[list[Recording], int]:
    """Also returns the most that were under way at once, from their first event to their end."""
    address = urlsplit(server.url)
    recordings = [Recording(bytearray()) for _ in range(count)]
    under_way = most_under_way = 0
    with selectors.DefaultSelector() as selector:
        connections = [
            socket.create_connection((address.hostname, address.port or 0)) for _ in recordings
        ]
        with worker_paused(server):
            for connection, recording in zip(connections, recordings, strict=True):
                connection.sendall(request)
                selector.register(connection, selectors.EVENT_READ, (connection, recording))
        while selector.get_map():
            if not (ready := selector.select(SILENCE_SECONDS)):
                raise RuntimeError("the server fell silent")
            for key, _ in ready:
                connection, recording = key.data
                under_way += not recording.data
                most_under_way = max(most_under_way, under_way)
                if received := connection.recv(1 << 16):
                    recording.data += received
                else:
                    under_way -= 1
                    selector.unregister(connection)
                    connection.close()
    return recordings, most_under_way


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--streams", type=int, default=2000, help="to be under way at once")
    parser.add_argument("--tokens", type=int, default=256, help="in each stream")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    config = {**TINY_QWEN3, "head_dim": 16, "num_experts_per_tok": 2}
    config["max_position_embeddings"] = PROMPT_TOKENS + args.tokens
    flags = ["--load-format=dummy", "--device=cpu", "--threads=1", "--heartbeat-timeout-seconds=60"]
    flags += [f"--max-num-seqs={args.streams}", f"--max-num-batched-tokens={4 * args.streams}"]
    with wordy_model(config) as folder, serve(args.binary, folder, *flags) as server:
        started, cpu_before = time.perf_counter(), processor_seconds(server.pid)
        recordings, at_once = record_streams(server, args.streams, chat_request(args.tokens))
        elapsed, cpu = time.perf_counter() - started, processor_seconds(server.pid) - cpu_before
        peak = peak_resident_bytes(server.pid)

    whole = sum(recording.is_whole(args.tokens) for recording in recordings)
    tokens = whole * args.tokens
    print(f"streams: {whole:,} whole, {args.streams - whole:,} failed, {at_once:,} at once")
    print(f"tokens: {tokens:,} in {elapsed:.1f} s, for {cpu:.2f} s of the coordinator's CPU")
    print(f"tokens per CPU second: {tokens / cpu:,.0f} (target: {LEAST_TOKENS_PER_CPU_SECOND:,})")
    print(f"peak memory: {peak / MIB:.0f} MiB (target: under {MOST_BYTES // MIB})")
    met = peak < MOST_BYTES and tokens / cpu > LEAST_TOKENS_PER_CPU_SECOND
    return 0 if met and whole == args.streams and at_once >= args.streams else 1


if __name__ == "__main__":
    sys.exit(main())
