"""Runs `conclave serve` on loopback for a benchmark, with the standard library alone."""

import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import IO, Any

DEFAULT_BINARY = Path(__file__).resolve().parent.parent / "build" / "conclave"
START_SECONDS = 900
STOP_SECONDS = 10

Prompt = str | Sequence[int] | Sequence[Sequence[int]]

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    pid: int
    url: str

    def get(self, path: str) -> str:
        with _opener.open(self.url + path) as reply:
            return str(reply.read().decode())

    def ranks(self) -> list[dict[str, Any]]:
        return list(json.loads(self.get("/cluster"))["ranks"])

    def pids(self) -> list[int]:
        return [self.pid, *(rank["pid"] for rank in self.ranks())]

    def metrics(self) -> dict[str, float]:
        """Each name's sum over its series."""
        totals: dict[str, float] = defaultdict(float)
        for name, value in re.findall(r"^([\w:]+)(?:{.*})? (\S+)$", self.get("/metrics"), re.M):
            totals[name] += float(value)
        return totals

    def prompt_tokens(self, messages: Sequence[Mapping[str, object]]) -> int:
        body = json.dumps({"messages": messages}).encode()
        with _opener.open(self.url + "/tokenize", body) as reply:
            return int(json.load(reply)["count"])

    def _post(self, prompt: Prompt, fields: Mapping[str, object]) -> HTTPResponse:
        body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, **fields}
        reply: HTTPResponse = _opener.open(self.url + "/v1/completions", json.dumps(body).encode())
        return reply

    def complete(self, prompt: Prompt, **fields: object) -> dict[str, Any]:
        with self._post(prompt, {**fields, "return_token_ids": True}) as reply:
            return dict(json.load(reply)["choices"][0])

    def stream(self, prompt: Sequence[int], **fields: object) -> Iterator[list[int]]:
        """Yields each step's tokens as they come."""
        with self._post(prompt, {**fields, "return_token_ids": True, "stream": True}) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RuntimeError(event["error"]["message"])
                    yield event["choices"][0]["token_ids"]

    def chat_first_token_seconds(self, text: str, **fields: object) -> float:
        """Reads the whole reply, and returns how long its first text took."""
        body = {"messages": [{"role": "user", "content": text}], "stream": True, **fields}
        sent = time.perf_counter()
        with _opener.open(self.url + "/v1/chat/completions", json.dumps(body).encode()) as reply:
            times = [time.perf_counter() for line in reply if re.search(rb'"content":"[^"]', line)]
        return times[0] - sent

    def event_times(self, prompt: Sequence[int], count: int, **fields: float) -> list[float]:
        """Generates `count` tokens, greedily by default, and returns when each step's arrived."""
        with self._post(prompt, {**fields, "max_tokens": count, "stream": True}) as reply:
            return [time.perf_counter() for line in reply if b'"choices"' in line]

    def token_times(self, prompt: Sequence[int], count: int, **fields: float) -> list[float]:
        """The same, for a server that gives one token in each step."""
        times = self.event_times(prompt, count, **fields)
        if len(times) != count:
            raise RuntimeError(f"asked for {count} tokens and got {len(times)}")
        return times

    def stream_times(self, prompts: Sequence[Sequence[int]], count: int) -> list[list[float]]:
        """`token_times` of each prompt, all at once."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.token_times(prompt, count), prompts))


def decode_rate(streams: Sequence[Sequence[float]]) -> float:
    """Total tokens a second, from each token's time, while all the streams were decoding."""
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    together = [[time for time in times if start <= time <= end] for times in streams]
    if min(map(len, together)) < 2:
        raise RuntimeError("the streams never decoded together")
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in together)


def peak_resident_bytes(pid: int) -> int:
    kibibytes = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes[0]) * 1024


def private_bytes(pid: int) -> int:
    """What is resident now, and shared with no other process."""
    usage = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"Private_(?:Clean|Dirty):\s+(\d+)", usage)))


def processor_seconds(*pids: int) -> float:
    """Of their living threads, in user and kernel mode, and not of their children."""
    files = [file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_until_healthy(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.get("/health")
            return
        except (urllib.error.URLError, ConnectionError):
            time.sleep(0.05)
    raise RuntimeError("the server did not start")


@contextmanager
def held_log() -> Iterator[IO[bytes]]:
    """A file for a program's log, which is shown only if the block fails."""
    with tempfile.TemporaryFile() as log:
        try:
            yield log
        except Exception:
            log.seek(0)
            sys.stderr.write(log.read().decode(errors="replace"))
            raise


@contextmanager
def serve(binary: Path, *arguments: object, log: IO[bytes] | None = None) -> Iterator[Server]:
    port = _free_port()
    command = [binary, "serve", *arguments, "--port", port, "--grpc-port", 0]
    with subprocess.Popen(list(map(str, command)), stderr=log) as process:
        try:
            server = Server(process.pid, f"http://127.0.0.1:{port}")
            _wait_until_healthy(server, process)
            yield server
        finally:
            # Unlike SIGTERM, it waits for no stream that has hung.
            process.send_signal(signal.SIGINT)
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
