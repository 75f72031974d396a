"""A coordinator and workers on loopback, which nothing restarts."""

import contextlib
import os
import signal

from tests.serving.harness import ANY_PORTS, Server, streamed_tokens, wait_until

LONG = {"max_tokens": 1500, "temperature": 1, "seed": 3, "frequency_penalty": 0.1}


def start_coordinator(conclave, model, *flags, port=0, ranks=2):
    """Returns the program and its control port."""
    ports = (*ANY_PORTS, "--control-port", port)
    program = conclave.start("coordinator", model, *ports, "--data-parallel-size", ranks, *flags)
    return program, program.wait_for_log(r'workers on 127.0.0.1:(\d+)["\n]')[1]


def start_worker(conclave, port, *flags, prefix=()):
    common = ("--coordinator", f"127.0.0.1:{port}", "--device", "cpu", "--threads", 1)
    return conclave.start("worker", *common, *flags, prefix=prefix)


def wait_for_states(server, *states):
    """Waits until the ranks have these states, in any order."""
    wait_until(lambda: sorted(rank["state"] for rank in server.ranks()) == sorted(states))


class Cluster:
    def __init__(self, conclave, model, *flags, ranks=3, worker_flags=()):
        self._conclave = conclave
        self.coordinator, self.port = start_coordinator(conclave, model, *flags, ranks=ranks)
        self.workers = {}
        for _ in range(ranks):
            self.add_worker(*worker_flags)
        self.server = Server(self.coordinator)

    def add_worker(self, *flags):
        worker = start_worker(self._conclave, self.port, *flags)
        self.workers[worker.process.pid] = worker
        return worker

    def worker(self, busy):
        ranks = (rank for rank in self.server.ranks() if rank["state"] == "ready")
        return self.workers[next(r["pid"] for r in ranks if bool(r["running_requests"]) == busy)]

    @contextlib.contextmanager
    def held_still(self):
        """So that a request cannot finish before the test has acted."""
        pids = [rank["pid"] for rank in self.server.ranks() if rank["pid"]]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
        for pid in pids:
            os.kill(pid, signal.SIGCONT)

    def interrupt(self, stop, busy):
        """Streams LONG, signals a worker in its course, and returns the worker and the tokens."""
        events = self.server.stream("a", **LONG)
        first = next(events)
        with self.held_still():
            victim = self.worker(busy)
            victim.process.send_signal(stop)
        return victim, streamed_tokens([first, *events])
