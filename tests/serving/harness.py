"""Starts the conclave program, and talks HTTP to it."""

import contextlib
import http.client
import json
import random
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from prometheus_client.parser import text_string_to_metric_families

# Only a failing test waits this long.
PATIENCE_SECONDS = 60
ANY_PORTS = ("--port", 0, "--grpc-port", 0)
# Of each tensor of a small model's expert, so many are read once more, to check the fingerprint.
SAMPLE_BYTES = 512
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def wait_until(condition, patience=PATIENCE_SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def in_parallel(function, arguments):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, arguments))


def random_tokens(count, seed=0):
    """Ordinary tokens that every tiny model has."""
    return random.Random(seed).choices(range(3, 320), k=count)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Program:
    """A running command, whose output goes to a file."""

    def __init__(self, command, log_file):
        self._log_file = log_file
        with log_file.open("wb") as log:
            self.process = psutil.Popen(
                [str(word) for word in command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_for_log(self, pattern, patience=PATIENCE_SECONDS):
        wait_until(lambda: has_ended(self.process) or re.search(pattern, self.log()), patience)
        found = re.search(pattern, self.log())
        assert found, self.log()
        return found

    def bytes_read(self):
        return self.process.io_counters().read_chars

    def exit_status(self):
        return self.process.wait(PATIENCE_SECONDS)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.exit_status()


class Server:
    """A client of `serve` or `coordinator`, which it waits for."""

    def __init__(self, program, dial=socket.create_connection, patience=PATIENCE_SECONDS):
        self.program = program
        self.dial = dial
        announcement = r"at (https?://(\S+):(\d+)), and gRPC at (\S+\d)[\"\n]"
        self.url, self.host, port, self.grpc_address = program.wait_for_log(
            announcement, patience
        ).groups()
        self.port = int(port)

    @property
    def grpc_port(self):
        return int(self.grpc_address.rpartition(":")[2])

    def connect(self):
        return self.dial((self.host, self.port), PATIENCE_SECONDS)

    @contextlib.contextmanager
    def send(self, path, body=None, headers=None):
        """Sends a request, and hangs up when the block ends."""
        with contextlib.closing(http.client.HTTPConnection(self.host, self.port)) as connection:
            connection.sock = self.connect()
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            # http.client writes twice. If it paused between, a crowded server would refuse it.
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
            yield connection

    def request(self, path, body=None, headers=None):
        with self.send(path, body, headers) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def json(self, path, body=None):
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def complete(self, prompt, **fields):
        """The one choice of a completion, with the usage added."""
        reply = self.json(COMPLETIONS, completion(prompt, **fields))
        return {**reply["choices"][0], "usage": reply["usage"]}

    def stream(self, prompt, **fields):
        """Yields a completion's events as they come."""
        with self.send(COMPLETIONS, completion(prompt, stream=True, **fields)) as connection:
            for line in connection.getresponse():
                if line == b"data: [DONE]\n":
                    return
                if line.strip() and not line.startswith(b":"):
                    yield json.loads(line.removeprefix(b"data: "))
        raise AssertionError("the stream ended without [DONE]")

    def ranks(self):
        return self.json("/cluster")["ranks"]

    def bytes_read_by_rank(self):
        return [psutil.Process(rank["pid"]).io_counters().read_chars for rank in self.ranks()]

    def metric(self, name, **labels):
        # Parsing a whole scrape is too slow for the tests that watch a value change.
        lines = (line for line in self.request("/metrics")[1].splitlines() if name in line)
        families = text_string_to_metric_families("\n".join(lines))
        samples = (sample for family in families for sample in family.samples)
        (value,) = (
            sample.value
            for sample in samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        )
        return value

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(self.metric(name) for name in gauges))


def completion(prompt, **fields):
    """A request that is greedy, and ends only by length, unless `fields` say otherwise."""
    defaults = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, **defaults, "return_tokens_as_token_ids": True, **fields}


def streamed_tokens(events):
    return [token for event in events for token in event["choices"][0]["token_ids"]]


class Launcher:
    """Runs the program, and kills whatever is still running when it is closed."""

    def __init__(self, binary, log_folder):
        self.binary = binary
        self._log_folder = log_folder
        self._programs = []

    def run(self, *arguments, **options):
        command = [self.binary, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, **options
        )

    def start(self, *arguments, prefix=()):
        log_file = self._log_folder / f"{len(self._programs)}-{arguments[0]}.log"
        self._programs.append(Program([*prefix, self.binary, *arguments], log_file))
        return self._programs[-1]

    def start_serving(self, model, *flags, ranks=1):
        sizes = ("--data-parallel-size", ranks, "--threads", 1)
        return self.start("serve", model, *ANY_PORTS, "--device", "cpu", *sizes, *flags)

    def serve(self, model, *flags, ranks=1):
        return Server(self.start_serving(model, *flags, ranks=ranks))

    def close(self):
        for program in self._programs:
            program.kill()
            # pytest shows this only for a test that failed.
            print(program.log())
