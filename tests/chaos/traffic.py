"""Clients that stream without a break, and check every answer."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.serving.harness import random_tokens, wait_until

# So many tokens clear a request of the deaths that it has seen.
TOKENS_THAT_CLEAR = 8
# A random MTP block guesses well only when it is hot or has few tokens to choose from.
STYLES = [
    {"temperature": 8, "top_p": 0.95, "frequency_penalty": 0.1},
    {"temperature": 0, "logit_bias": dict.fromkeys(range(10, 14), 12)},
    {
        "temperature": 8,
        "top_k": 200,
        "cache_salt": "a",
        "logit_bias": {10: 9},
        "repetition_penalty": 1.1,
    },
]


def workload(requests_each):
    """The requests of each client. The last client's are nearly all prefill."""
    shapes = [(5, 90), (30, 70), (400, 3)]
    seeds = itertools.count()
    return [
        [
            {
                "prompt": random_tokens(prompt + 7 * index, seed),
                "max_tokens": output + index,
                "seed": seed,
                "logprobs": 0,
                **STYLES[index % len(STYLES)],
            }
            for index, seed in zip(range(requests_each), seeds, strict=False)
        ]
        for prompt, output in shapes
    ]


def scored_tokens(choice):
    return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))


class Client:
    """Sends its requests round and round. `script` pairs each with its scored tokens."""

    def __init__(self, server, script):
        self._server, self._script = server, script
        self.answers = self.tokens = 0
        self.gaps = []

    def run(self, stop):
        for request, expected in itertools.cycle(self._script):
            if stop.is_set():
                return
            received = self._stream(request)
            assert received == expected, f"the answer with seed {request['seed']} changed"
            self.answers += 1

    def _stream(self, request):
        received, previous = [], None
        for event in self._server.stream(**request):
            assert "choices" in event, f"the request with seed {request['seed']} failed: {event}"
            now = time.monotonic()
            if previous is not None:
                self.gaps.append(now - previous)
            previous = now
            arrived = scored_tokens(event["choices"][0])
            received += arrived
            self.tokens += len(arrived)
        return received


class Traffic:
    def __init__(self, clients, runs):
        self.clients, self._runs = clients, runs

    def check(self):
        """Raises whatever has ended a client."""
        for run in self._runs:
            if run.done():
                run.result()

    def wait_for_progress(self):
        """Until no open request is suspected of a death. Returns the longest gap between two
        events of a stream since the last call."""
        marks = [(client, client.answers, client.tokens) for client in self.clients]

        def all_advanced():
            self.check()
            # Twice, since some tokens may have been on their way.
            return all(
                client.answers > answers or client.tokens >= tokens + 2 * TOKENS_THAT_CLEAR
                for client, answers, tokens in marks
            )

        wait_until(all_advanced)
        gaps = []
        for client in self.clients:
            taken, client.gaps = client.gaps, []
            gaps += taken
        return max(gaps, default=0)


@contextlib.contextmanager
def streaming(server, scripts):
    """Runs a client for each script. When the block ends, each finishes its open request."""
    clients, stop = [Client(server, script) for script in scripts], threading.Event()
    with ThreadPoolExecutor(len(clients)) as pool:
        traffic = Traffic(clients, [pool.submit(client.run, stop) for client in clients])
        try:
            yield traffic
        finally:
            stop.set()
    traffic.check()
