"""Times plain PyTorch on the work that Conclave's GPU targets are about, as their baseline.

It uses bfloat16 and CUDA graphs, and prints one JSON object of seconds. Its keys are the names of
kernel_bench's cases, and `step/STREAMS` for a whole decode step.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial

import gpu_decode
import torch
from dummy_models import QWEN3_30B_A3B, TINY_QWEN3, Config
from torch import Tensor
from torch.nn import functional

# So many layers take turns, which is far more than the second-level cache holds.
DISTINCT_LAYERS = 4
LATENT_WIDTH = 576
LATENT_VALUE_WIDTH = 512


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def norm(rows: Tensor) -> Tensor:
    return functional.rms_norm(rows, rows.shape[-1:])


def multiply_groups(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return functional.grouped_mm(rows, weights.mT, offs=ends)


class Layer:
    """Qwen3-MoE's, less the rotation and the write to the cache, which only favours PyTorch."""

    def __init__(self, config: Config) -> None:
        hidden, width = config["hidden_size"], config["moe_intermediate_size"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_size, self.chosen = config["head_dim"], config["num_experts_per_tok"]
        self.qkv = random((self.heads + 2 * self.kv_heads) * self.head_size, hidden)
        self.output = random(hidden, self.heads * self.head_size)
        self.router = random(config["num_experts"], hidden)
        self.w13 = random(config["num_experts"], 2 * width, hidden)
        self.w2 = random(config["num_experts"], hidden, width)

    def route(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, the assignments in order of their experts, and where each expert's end."""
        logits, experts = functional.linear(rows, self.router).topk(self.chosen)
        ordered, order = experts.flatten().sort()
        numbers = torch.arange(len(self.router))
        ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)
        return logits.softmax(-1), order, ends

    def gate(self, rows: Tensor, order: Tensor, ends: Tensor) -> Tensor:
        gates, ups = multiply_groups(rows[order // self.chosen], self.w13, ends).chunk(2, -1)
        return functional.silu(gates) * ups

    def decode(self, state: Tensor, cache: Tensor) -> Tensor:
        streams = len(state)
        heads = functional.linear(norm(state), self.qkv).view(streams, -1, self.head_size)
        queries = norm(heads[:, : self.heads]).view(streams, self.kv_heads, -1, self.head_size)
        attended = functional.scaled_dot_product_attention(queries, cache[0], cache[1])
        state = state + functional.linear(attended.flatten(1), self.output)
        rows = norm(state)
        weights, order, ends = self.route(rows)
        outputs = multiply_groups(self.gate(rows, order, ends), self.w2, ends)
        outputs = torch.empty_like(outputs).index_copy_(0, order, outputs)
        return state + (weights[:, None] @ outputs.view(streams, self.chosen, -1))[:, 0]


def attend_to_latents(queries: Tensor, cache: Tensor) -> Tensor:
    return (queries @ cache.mT).softmax(-1) @ cache[..., :LATENT_VALUE_WIDTH]


def cases(tiny: bool) -> Iterator[tuple[str, Callable[[], object]]]:
    config = TINY_QWEN3 if tiny else QWEN3_30B_A3B
    hidden = config["hidden_size"]
    layers = [Layer(config) for _ in range(DISTINCT_LAYERS)]
    head = random(config["vocab_size"], hidden)

    def step(state: Tensor, caches: Tensor) -> Tensor:
        for index in range(config["num_hidden_layers"]):
            state = layers[index % len(layers)].decode(state, caches[index % len(layers)])
        return functional.linear(norm(state), head).argmax(-1)

    layer = layers[0]
    for load in gpu_decode.TINY_LOADS if tiny else gpu_decode.REAL_LOADS:
        caches = random(len(layers), 2, load.streams, layer.kv_heads, load.context, layer.head_size)
        yield f"step/{load.streams}", partial(step, random(load.streams, hidden), caches)

    # The sizes are those of gpu_kernel_bench.cc.
    count, streams, context = (70, 2, 40) if tiny else (4096, 128, 4096)
    rows = norm(random(count, hidden))
    order, ends = layer.route(rows)[1:]
    attended, inner = random(count, layer.output.shape[1]), layer.gate(rows, order, ends)
    yield f"Float8/qkv/library/rows:{count}", partial(functional.linear, rows, layer.qkv)
    yield f"Float8/output/library/rows:{count}", partial(functional.linear, attended, layer.output)
    yield f"Float8/w13/library/rows:{count}", partial(layer.gate, rows, order, ends)
    yield f"Float8/w2/library/rows:{count}", partial(multiply_groups, inner, layer.w2, ends)
    cache = random(streams, context, LATENT_WIDTH)
    for heads in (16, 128):
        name = f"AttendToLatents/heads:{heads}/rows:{streams}"
        yield name, partial(attend_to_latents, random(streams, heads, LATENT_WIDTH), cache)


def seconds_of(run: Callable[[], object], on_gpu: bool) -> float:
    turns = 20 if on_gpu else 1
    run()
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
        run()
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(turns):
        run()
    if on_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU, as a rehearsal")
    tiny = parser.parse_args().tiny
    torch.set_default_device("cpu" if tiny else "cuda")
    print(json.dumps({name: seconds_of(run, not tiny) for name, run in cases(tiny)}))


if __name__ == "__main__":
    main()
