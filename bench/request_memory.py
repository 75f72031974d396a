"""Compares what the budget counts for requests with the memory that the processes really take.

Each kind of request gets a new server. The exit status is 1 if open requests took more than was
counted for them, or if a refusal took more than 16 times its body.
"""

import argparse
import http.client
import json
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from dummy_models import TINY_QWEN3, model_folder
from server import DEFAULT_BINARY, Server, held_log, peak_resident_bytes, serve

MIB = 1 << 20
VOCABULARY = 50_000
CONTEXT = 1 << 17
MOST_TIMES_THE_BODY = 16
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

# Each is sent this many times.
OPEN: dict[str, tuple[int, dict[str, object]]] = {
    "short streams": (900, {"prompt": [5] * 16}),
    "2,048 choices": (7, {"prompt": [[5]] * 16, "n": 128}),
    "stop strings": (8, {"prompt": [[5]] * 2, "n": 128, "stop": ["ab" * 2048] * 64}),
    "stop tokens": (4, {"prompt": [5], "n": 128, "stop_token_ids": list(range(40_000))}),
    "biases": (4, {"prompt": [5], "n": 128, "logit_bias": dict.fromkeys(range(4096), 1)}),
    "long prompts": (3, {"prompt": [5] * 100_000, "n": 128}),
    "penalties": (2, {"prompt": list(range(40_000)), "n": 128, "repetition_penalty": 2}),
}


def many(item: bytes, count: int = 0) -> bytes:
    """By default, 8 MiB of them."""
    return b",".join([item] * (count or 8 * MIB // (len(item) + 1)))


REFUSED = {
    "empty prompts": (COMPLETIONS, b'{"prompt":[%s]}' % many(b"[]")),
    "token ids": (COMPLETIONS, b'{"prompt":[%s]}' % many(b"1")),
    "unknown values": (COMPLETIONS, b'{"x":[%s]}' % many(b'{"":{}}')),
    "text": (COMPLETIONS, b'{"prompt":"%s"}' % many(b"a")),
    "messages": (CHAT, b'{"messages":[%s]}' % many(b'{"role":"user","content":"a"}')),
    "a tool's schema": (
        CHAT,
        b'{"messages":[],"tools":[{"function":{"name":"f","parameters":{"x":[%s]}}}]}'
        % many(b"{}"),
    ),
    # The rest are within the limits on items and bytes, and too long only as tokens.
    "one word": (COMPLETIONS, b'{"prompt":"%s"}' % (b"a" * 4 * MIB)),
    "fewer messages": (
        CHAT,
        b'{"messages":[%s]}' % many(b'{"role":"user","content":"aaaa"}', 60_000),
    ),
    "parts": (
        CHAT,
        b'{"messages":[{"role":"user","content":[%s]}]}'
        % many(b'{"type":"text","text":"aaaa"}', 60_000),
    ),
    "tools": (
        CHAT,
        b'{"messages":[{"role":"user","content":"a"}],"tools":[%s]}'
        % many(b'{"type":"function","function":{"name":"aaaa","parameters":{}}}', 30_000),
    ),
}


@contextmanager
def fresh_server(binary: Path) -> Iterator[Server]:
    """Its one place is soon taken, so that the other choices wait and hold still."""
    tokenizer = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}
    config = {**TINY_QWEN3, "max_position_embeddings": CONTEXT, "vocab_size": VOCABULARY}
    flags = ("--load-format", "dummy", "--device", "cpu", "--threads", 1, "--max-num-seqs", 1)
    with model_folder(config) as folder, held_log() as log:
        (folder / "tokenizer.json").write_text(
            json.dumps({**tokenizer, "decoder": {"type": "ByteLevel"}})
        )
        (folder / "chat_template.jinja").write_text("{{ tools }}{{ messages }}")
        with serve(binary, folder, *flags, log=log) as server:
            server.complete([5] * 600, max_tokens=4)
            yield server


def post(server: Server, path: str, body: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    connection.request("POST", path, body)
    return connection


def resident_bytes(pids: list[int]) -> list[int]:
    texts = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return [1024 * int(re.findall(r"RssAnon:\s+(\d+)", text)[0]) for text in texts]


@contextmanager
def probing(server: Server) -> Iterator[list[float]]:
    """Collects how long each probe waited for the event loop."""
    waits: list[float] = []
    over = threading.Event()

    def probe() -> None:
        while not over.wait(0.005):
            start = time.perf_counter()
            server.get("/live")
            waits.append(time.perf_counter() - start)

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        yield waits
    finally:
        over.set()
        thread.join()


def measure_open(server: Server, name: str, copies: int, fields: dict[str, object]) -> bool:
    pids = server.pids()
    before = resident_bytes(pids)

    def grown() -> list[float]:
        time.sleep(2)  # for the choices to reach their rank, and freed pages the system
        return [(now - then) / MIB for now, then in zip(resident_bytes(pids), before, strict=True)]

    with ExitStack() as stack, probing(server) as waits:
        endless = {"max_tokens": 20_000, "ignore_eos": True, "stream": True}
        stack.enter_context(
            closing(post(server, COMPLETIONS, json.dumps({"prompt": [5], **endless}).encode()))
        )
        body = json.dumps({**fields, **endless}).encode()
        opened = [
            stack.enter_context(closing(post(server, COMPLETIONS, body))) for _ in range(copies)
        ]
        responses = [stack.enter_context(connection.getresponse()) for connection in opened]
        if any(response.status != 200 for response in responses):
            raise RuntimeError(f"{name}: a request was refused")
        held = grown()
        counted = server.metrics()["conclave_request_memory_bytes"] / MIB
    left = grown()
    print(
        f"{name:16}{counted:9.0f}{held[0]:13.0f}{held[1]:7.0f}{sum(held) / counted:7.2f}"
        f"{left[0]:9.0f} +{left[1]:4.0f}{1000 * max(waits):15.0f}"
    )
    return sum(held) <= counted


def measure_refusal(server: Server, name: str, path: str, body: bytes) -> bool:
    before = peak_resident_bytes(server.pid)
    with closing(post(server, path, body)) as connection:
        status = connection.getresponse().status
    ratio = (peak_resident_bytes(server.pid) - before) / len(body)
    print(f"{name:16}{status:7}{ratio:16.1f}")
    return status == 400 and ratio <= MOST_TIMES_THE_BODY


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    binary = parser.parse_args().binary
    met = True
    print("open, in MiB      counted  coordinator   rank  ratio  after leaving  worst probe, ms")
    for name, (copies, fields) in OPEN.items():
        with fresh_server(binary) as server:
            met &= measure_open(server, name, copies, fields)
    print("\nrefused          status  times its body")
    for name, (path, body) in REFUSED.items():
        with fresh_server(binary) as server:
            met &= measure_refusal(server, name, path, body)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
