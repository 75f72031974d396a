"""The table: each row is a ratio of two measured series, and the range that it must lie in."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from comparison.workloads import CHAT, LONG, PROMPT, STREAMS, TEXT, Quantity, Workload


class Runner(StrEnum):
    """In the order of their turns."""

    LLAMA = "llama.cpp"
    OURS = "conclave"
    READER = "reader"
    TWO_RANKS = "two ranks"
    FP8 = "FP8 experts"
    FP4 = "FP4 experts"
    FAST = "default"
    EXACT = "float32"

    @property
    def engine(self) -> str:
        """The one whose rows it belongs to."""
        return Runner.LLAMA if self == Runner.LLAMA else Runner.OURS


@dataclass(frozen=True)
class Series:
    runner: Runner
    workload: Workload
    quantity: Quantity


Results = Mapping[Series, Sequence[float]]


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    quantity: Quantity
    subject: Runner = Runner.OURS
    baseline: Runner = Runner.LLAMA
    least: float = 0
    most: float = math.inf
    rounds: int = 3  # unless --rounds says otherwise

    @property
    def sides(self) -> list[Series]:
        return [
            Series(each, self.workload, self.quantity) for each in (self.subject, self.baseline)
        ]

    def ratio(self, results: Results) -> float | None:
        """Of the medians, if both sides ran."""
        if not all(side in results for side in self.sides):
            return None
        subject, baseline = (statistics.median(results[side]) for side in self.sides)
        return subject / baseline

    def is_met(self, ratio: float) -> bool:
        return self.least <= ratio <= self.most

    @property
    def target(self) -> str:
        if self.most == math.inf:
            return f">= {self.least:g}"
        return f"{self.least:g} to {self.most:g}" if self.least else f"<= {self.most:g}"


ROWS = [
    Row("decode", CHAT, Quantity.DECODE, least=1.1),
    Row("decode_bandwidth", CHAT, Quantity.READ, baseline=Runner.READER, least=0.8),
    Row("decode_4k", LONG, Quantity.DECODE, least=1.2),
    Row("prefill_512", PROMPT, Quantity.PREFILL, least=1.5),
    Row("prefill_4k", LONG, Quantity.PREFILL, least=1.5),
    Row("streams_16", STREAMS, Quantity.DECODE, least=1.5),
    Row("two_ranks", STREAMS, Quantity.DECODE, Runner.TWO_RANKS, Runner.OURS, least=0.85),
    Row("fp8_bandwidth", CHAT, Quantity.READ, Runner.FP8, Runner.READER, least=0.65),
    Row("fp4_bandwidth", CHAT, Quantity.READ, Runner.FP4, Runner.READER, least=0.65),
    Row("memory", LONG, Quantity.MEMORY, most=1, rounds=1),
    Row("perplexity", TEXT, Quantity.PERPLEXITY, Runner.FAST, Runner.EXACT, 0.99, 1.01, rounds=1),
]
# Shows that the streams' tokens spread over the experts.
ROUTING = Series(Runner.OURS, STREAMS, Quantity.EXPERTS)
