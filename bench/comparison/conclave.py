"""Conclave as an engine, through `conclave serve` on loopback."""

import random
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from perplexity import PROSE, WORDS, first_words, log_probabilities, perplexity
from seeded_model import bytes_per_token
from server import Server, decode_rate, held_log, peak_resident_bytes, private_bytes, serve

from comparison.models import CONFIG
from comparison.workloads import CONTEXT, GB, MIB, Quantity, Samples, Workload

# As many as llama-batched-bench warms up with.
WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Conclave:
    binary: Path
    model: Path
    threads: int  # in all
    flags: Sequence[str]
    ranks: int = 1

    def __call__(self, workload: Workload, quantities: Set[Quantity]) -> Samples:
        return self._score_text() if Quantity.PERPLEXITY in quantities else self._time(workload)

    @contextmanager
    def _serve(self, *flags: object) -> Iterator[Server]:
        sizes = ("--data-parallel-size", self.ranks, "--threads", self.threads // self.ranks)
        arguments = (self.model, "--device", "cpu", *sizes, *flags, *self.flags)
        with held_log() as log, serve(self.binary, *arguments, log=log) as server:
            yield server

    def _score_text(self) -> Samples:
        with self._serve() as server:
            logprobs = log_probabilities(server, first_words(PROSE, WORDS))
        return {Quantity.PERPLEXITY: [perplexity(logprobs)]}

    def _time(self, workload: Workload) -> Samples:
        rng = random.Random(0)
        vocabulary = range(CONFIG["vocab_size"])
        prefill, decode = [], []
        cache = ("--kv-cache-dtype", "float16", "--kv-cache-tokens", CONTEXT)
        with self._serve(*cache, "--no-enable-prefix-caching") as server:
            server.token_times(rng.choices(vocabulary, k=WARM_UP_TOKENS), 1)
            for _ in range(workload.warm_ups + workload.repeats):
                prompts = [
                    rng.choices(vocabulary, k=workload.prompt) for _ in range(workload.streams)
                ]
                start = time.perf_counter()
                streams = server.stream_times(prompts, 1 + workload.steps)
                begun = max(times[0] for times in streams)
                prefill.append(workload.streams * workload.prompt / (begun - start))
                if workload.steps > 0:
                    decode.append(decode_rate(streams))
            # The workers are now at their largest, and their pages include the shared program.
            workers = [rank["pid"] for rank in server.ranks()]
            peak = sum(map(peak_resident_bytes, workers)) + private_bytes(server.pid)
            metrics = server.metrics()
        del prefill[: workload.warm_ups], decode[: workload.warm_ups]
        token_bytes = bytes_per_token(self.model)
        return {
            Quantity.PREFILL: prefill,
            Quantity.DECODE: decode,
            Quantity.READ: [rate * token_bytes / GB for rate in decode],
            Quantity.MEMORY: [peak / MIB],
            Quantity.EXPERTS: [
                metrics["conclave_active_experts_sum"] / metrics["conclave_active_experts_count"]
            ],
        }
