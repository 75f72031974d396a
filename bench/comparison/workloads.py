"""What the engines are asked to do, and what is measured meanwhile."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from enum import StrEnum


class Quantity(StrEnum):
    PREFILL = "prefill tokens/s"
    DECODE = "decode tokens/s"
    READ = "read GB/s"
    MEMORY = "peak MiB"
    PERPLEXITY = "perplexity"
    EXPERTS = "active experts"  # in a layer of a step, on average


@dataclass(frozen=True)
class Workload:
    name: str
    prompt: int  # random tokens, in each stream
    steps: int  # of decoding, after the token that the prompt gives
    streams: int = 1
    repeats: int = 1  # in each turn
    warm_ups: int = 0  # untimed, before those


CHAT = Workload("chat", prompt=32, steps=32, repeats=2, warm_ups=1)
# llama.cpp warms up with a short prompt, and the first long one faults in its buffers.
PROMPT = Workload("prompt", prompt=512, steps=0, warm_ups=1)
LONG = Workload("long", prompt=4096, steps=64)
STREAMS = Workload("streams", prompt=32, steps=32, streams=16)
# The real model scores a text of its own.
TEXT = Workload("text", prompt=0, steps=0)

# The tokens that both engines' caches hold. llama.cpp rounds that up to a multiple of 256.
CONTEXT = 4096 + 256
MIB, GB = 1 << 20, 1e9

Samples = dict[Quantity, list[float]]
# Starts, runs a workload, and stops. The result has at least the quantities asked for.
Engine = Callable[[Workload, Set[Quantity]], Samples]
