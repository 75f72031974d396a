"""Prints how fast DeepSeek's models could decode on a group of GPUs, from bytes and operations.

This is a model and not a measurement. docs/ceilings.md has its assumptions.
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass

GIB = 2**30
MIB = 2**20
VOCABULARY = 129280
EXPERTS = 256
CARDS_IN_MACHINE = 8
# As in worker/exchange and the default of --max-padded-exchange-mib.
SMALL_STEP_ROWS = 256
FEWEST_MACHINES_FOR_STAGES = 3
MAX_PADDED_MIB = 256
# Measured by many_streams.py.
COORDINATOR_TOKENS_PER_SECOND = 165_000
# Bytes for each weight, with its share of the scales.
BF16, FP8, FP4 = 2, 1 + 4 / 128**2, 1 / 2 + 1 / 32


@dataclass(frozen=True)
class Card:
    """Rates are for each second, and those of links for each direction."""

    name: str
    capacity: float
    bandwidth: float
    bf16_operations: float
    fp8_operations: float
    nvlink: float
    network: float


H20 = Card("H20", 96 * GIB, 4000e9, 148e12, 296e12, 450e9, 25e9)
H800 = Card("H800", 80 * GIB, 3352e9, 989e12, 1979e12, 200e9, 50e9)


@dataclass(frozen=True)
class Weights:
    count: int
    width: float

    @property
    def bytes(self) -> float:
        return self.count * self.width


@dataclass(frozen=True)
class Scan:
    """One layer's pass over cached rows, for one token."""

    rows: int
    row_bytes: int
    multiply_adds_each: int


@dataclass(frozen=True)
class Model:
    """A model at some length of context, with the FP8 cache."""

    name: str
    hidden: int
    moe_layers: int
    chosen: int
    expert: Weights
    replicated: Sequence[Weights]  # all but the embedding, of which a token reads one row
    scans: Sequence[Scan]
    cache_bytes: float  # of one stream

    def parameters(self, experts: int = EXPERTS) -> int:
        replicated = sum(weights.count for weights in self.replicated)
        return replicated + self.moe_layers * experts * self.expert.count

    @property
    def embedding(self) -> Weights:
        return Weights(VOCABULARY * self.hidden, BF16)


def v3(context: int) -> Model:
    hidden, layers, dense_layers, heads = 7168, 61, 3, 128
    moe_layers = layers - dense_layers
    expert = Weights(3 * hidden * 2048, FP8)
    half_of_kv_b = heads * 128 * 512
    attention = hidden * (1536 + 576) + heads * (1536 * 192 + 128 * hidden) + half_of_kv_b
    replicated = [
        Weights(layers * attention, FP8),
        Weights(layers * half_of_kv_b, BF16),
        Weights(dense_layers * 3 * hidden * 18432 + moe_layers * expert.count, FP8),
        Weights((moe_layers * EXPERTS + VOCABULARY) * hidden, BF16),
    ]
    scans = [Scan(context, 656, heads * (576 + 512))] * layers
    return Model("V3", hidden, moe_layers, 8, expert, replicated, scans, layers * context * 656)


def v4_flash(context: int) -> Model:
    hidden, layers, heads, window = 4096, 43, 64, 128
    # The layers that compress 4 tokens and index the entries, and those that compress 128.
    sparse, heavy = 21, 20
    expert = Weights(3 * hidden * 2048, FP4)
    attention = hidden * (1024 + 512 + 8192) + heads * 512 * (1024 + 1024)
    compressors = 2 * hidden * (sparse * 2 * (512 + 128) + heavy * 512)
    replicated = [
        Weights(layers * (attention + expert.count) + sparse * 1024 * 64 * 128, FP8),
        Weights(compressors + (sparse * 64 + layers * EXPERTS + VOCABULARY) * hidden, BF16),
        Weights(layers * 2 * 24 * 4 * hidden, 4),  # hyper-connections
    ]
    entries = [min(context // 4, 512)] * sparse + [context // 128] * heavy + [0, 0]
    scans = [Scan(min(context, window) + count, 592, heads * 2 * 512) for count in entries]
    scans += [Scan(context // 4, 144, 64 * 128)] * sparse
    cache_bytes = context * (sparse * (592 + 144) / 4 + heavy * 592 / 128)
    cache_bytes += layers * min(context, window) * 592
    return Model("V4-Flash", hidden, layers, 6, expert, replicated, scans, cache_bytes)


@dataclass(frozen=True)
class Step:
    """A decode step in which every rank has `streams` rows, on the rank with the most experts."""

    model: Model
    card: Card
    ranks: int
    streams: int
    max_padded_bytes: int = MAX_PADDED_MIB * MIB

    @property
    def experts(self) -> int:
        return math.ceil(EXPERTS / self.ranks)

    def seconds_for(self, read_bytes: float, multiply_adds: float, in_fp8: bool = False) -> float:
        rate = self.card.fp8_operations if in_fp8 else self.card.bf16_operations
        return max(read_bytes / self.card.bandwidth, 2 * multiply_adds / rate)

    def dense_seconds(self) -> float:
        return sum(
            self.seconds_for(w.bytes, w.count * self.streams, w.width == FP8 and self.streams > 128)
            for w in self.model.replicated
        )

    def attention_seconds(self) -> float:
        return self.streams * sum(
            self.seconds_for(scan.rows * scan.row_bytes, scan.rows * scan.multiply_adds_each)
            for scan in self.model.scans
        )

    def expert_seconds(self) -> float:
        expert, chance = self.model.expert, self.model.chosen / EXPERTS
        tokens = self.ranks * self.streams
        busy, rows = 1 - (1 - chance) ** tokens, tokens * chance
        in_fp8 = expert.width == FP8 and rows > 64
        each = self.seconds_for(busy * expert.bytes, rows * expert.count, in_fp8)
        return self.model.moe_layers * self.experts * each

    def record_bytes(self) -> int:
        """A row's routing and its values, which are FP8 if the experts are."""
        hidden = self.model.hidden
        scales, values = (
            (hidden // 128, hidden) if self.model.expert.width == FP8 else (0, 2 * hidden)
        )
        return math.ceil((8 * self.model.chosen + 4 * scales) / 16) * 16 + values

    def row_bytes(self) -> int:
        """A record goes out, and one row of bfloat16 comes back."""
        return self.record_bytes() + 2 * self.model.hidden

    def is_padded(self) -> bool:
        sent = self.streams * self.row_bytes() * (self.ranks - 1)
        return self.streams <= SMALL_STEP_ROWS and sent <= self.max_padded_bytes

    def padded_seconds_a_byte(self) -> float:
        """For each byte that a rank contributes to a collective."""
        card, machines = self.card, math.ceil(self.ranks / CARDS_IN_MACHINE)
        if machines == 1:
            return (self.ranks - 1) / card.nvlink
        if machines >= FEWEST_MACHINES_FOR_STAGES:
            return (machines - 1) / card.network + (self.ranks - machines) / card.nvlink
        # Each card is where one of the rings leaves its machine.
        leaving = (self.ranks - 1) / CARDS_IN_MACHINE
        return max(leaving / card.network, (self.ranks - 1 - leaving) / card.nvlink)

    def exact_seconds_a_byte(self) -> float:
        """For each byte of a rank's rows, which go only to the ranks that need them."""
        chosen = self.model.chosen
        needed = 1 - math.comb(EXPERTS - self.experts, chosen) / math.comb(EXPERTS, chosen)
        near = min(self.ranks, CARDS_IN_MACHINE)
        return needed * max((near - 1) / self.card.nvlink, (self.ranks - near) / self.card.network)

    def exchange_seconds(self) -> float:
        each = self.padded_seconds_a_byte() if self.is_padded() else self.exact_seconds_a_byte()
        return self.model.moe_layers * self.streams * self.row_bytes() * each

    def seconds(self) -> float:
        computing = self.dense_seconds() + self.attention_seconds() + self.expert_seconds()
        return computing + self.exchange_seconds()

    def most_streams(self) -> int:
        """At the default utilization, less the runtime's reserve and 4 GiB of working memory."""
        model = self.model
        weights = sum(w.bytes for w in (*model.replicated, model.embedding))
        weights += model.moe_layers * self.experts * model.expert.bytes
        return int((0.9 * self.card.capacity - 5 * GIB - weights) // model.cache_bytes)


def describe(step: Step) -> list[str]:
    seconds = step.seconds()
    rate = step.streams / seconds
    parts = (step.dense_seconds(), step.attention_seconds(), step.expert_seconds())
    return [
        f"{step.model.name}, {step.ranks} {step.card.name}",
        str(step.streams),
        *(f"{1e3 * part:.1f}" for part in (*parts, step.exchange_seconds())),
        f"{step.exchange_seconds() / seconds:.0%}, {'padded' if step.is_padded() else 'exact'}",
        f"{1 / seconds:.0f}",
        f"{round(rate, -1):,.0f}",
        f"{step.ranks * rate / COORDINATOR_TOKENS_PER_SECOND:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=5000, help="tokens of each stream")
    parser.add_argument(
        "--streams", type=int, nargs="+", default=[8, 96], help="on each rank, if they fit"
    )
    parser.add_argument("--max-padded-exchange-mib", type=int, default=MAX_PADDED_MIB)
    options = parser.parse_args()
    if min(options.context, *options.streams) < 1:
        parser.error("--context and --streams must be positive")

    print(
        "| Group | Streams a rank | Dense, ms | Attention, ms | Experts, ms | Exchange, ms "
        "| Exchange's share | Tokens/s a stream | Tokens/s a GPU | Coordinator's load |"
    )
    print("|---" * 10 + "|")
    groups = [(v4_flash(options.context), H20, 8)]
    groups += [(v3(options.context), H800, ranks) for ranks in (16, 32, 64, 144)]
    for model, card, ranks in groups:
        most = Step(model, card, ranks, 1).most_streams()
        for streams in sorted({min(wanted, most) for wanted in options.streams if most > 0}):
            step = Step(model, card, ranks, streams, options.max_padded_exchange_mib * MIB)
            print("|", " | ".join(describe(step)), "|")


if __name__ == "__main__":
    main()
