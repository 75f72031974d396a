"""DeepSeek V4.1 and DSpark in plain PyTorch, with no cache, and small checkpoints of them.

V4-Flash-0731's DSpark is here too, behind V4 layers that have only a window.
"""

import collections
import functools
import itertools
import json
import math

import numpy
import sympy
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch.nn.functional import linear, pad, silu, softplus

from tests.text.test_engram_tokens import expected_map
from tests.tiny_recipes import COMPRESSED, YARN

DRAFTING = {
    **{key: value for key, value in COMPRESSED.items() if key != "rope_parameters"},
    "num_hash_layers": 0,
    "rms_norm_eps": 1e-6,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "routed_scaling_factor": 1.5,
    "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5,
    "rope_scaling": YARN,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 7,
    "dspark_markov_rank": 11,
}
CASES = {
    "deepseek-v4.1": {
        **DRAFTING,
        "model_type": "deepseek_v41",
        "architectures": ["DeepseekV41ForCausalLM"],
        "num_hidden_layers": 6,
        # The release's cache formats take whole groups of 32.
        "head_dim": 64,
        "index_head_dim": 32,
        "sliding_window": 9,
        "compress_ratios": [0, 2, 2, 1, 1, 1, 0, 0, 0],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 5],
        "candidate_source_layer_id": 3,
        "candidate_topk_blocks": 5,
        "candidate_block_size": 4,
        "engram_layer_ids": [1, 2],
        "engram_max_ngram_size": 4,
        "engram_vocab_size": 30,
        "engram_n_heads": 2,
        "engram_head_dim": 13,
        "engram_pad_token_id": 1,
        "num_nextn_predict_layers": 3,
        "dspark_target_layer_ids": [4, 5],
        "dspark_n_routed_experts": 5,
        "dspark_num_experts_per_tok": 2,
    },
    "deepseek-v4-dspark": {
        **DRAFTING,
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "compress_ratios": [0] * 6,
        "num_nextn_predict_layers": 1,
        "dspark_target_layer_ids": [1, 2],
    },
}
STAGES = 3
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# `context` is what DSpark's stages see of each token.
Output = collections.namedtuple("Output", ["logits", "context"])


class NewWeights(dict):
    """Makes up each weight when it is first asked for."""

    def __init__(self):
        self._generator = torch.Generator().manual_seed(41)

    def add(self, name, shape):
        noise = torch.randn(shape, generator=self._generator)
        if name.endswith(("norm.weight", "_scale", "_weight")):
            self[name] = 1 + 0.25 * noise
        elif len(shape) == 1:
            self[name] = 0.3 * noise
        elif name.endswith(("embed.weight", "markov_w1.weight")):
            self[name] = noise
        else:
            self[name] = (2.5 if name == "head.weight" else 1) * noise / shape[-1] ** 0.5


def write(config, folder):
    """The folder must have the tokenizer."""
    ids = token_map(folder)
    if "engram_layer_ids" in config:
        tables = [sum(primes) for primes in engram_primes(config)]
        config |= {"engram_compressed_vocab_size": max(ids) + 1, "engram_num_embeddings": tables}
    model, tokens = Model(config, NewWeights(), ids), list(range(8))
    model.draft(model.run(tokens).context, tokens, tokens[:5])
    save_file(dict(model.weights), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@functools.cache
def load(folder, rounds_cache=False):
    config = json.loads((folder / "config.json").read_text())
    return Model(config, load_file(folder / "model.safetensors"), token_map(folder), rounds_cache)


def token_map(folder):
    return expected_map(Tokenizer.from_file(str(folder / "tokenizer.json")))


def engram_primes(config):
    """A list for each of Engram's layers."""
    size = config["engram_vocab_size"]
    primes = sympy.primerange(size, 2 * size + 1000)
    count = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    return [list(itertools.islice(primes, count)) for _ in config["engram_layer_ids"]]


def to_e4m3(values):
    return values.to(torch.float8_e4m3fn).float()


def to_e2m1(values):
    return values.sign() * E2M1[(values.abs()[..., None] - E2M1).abs().argmin(-1)]


def power_of_two_from(least):
    return least.log2().ceil().exp2()


# A group's size, its scale from its largest magnitude, and the rounding of its values.
WINDOW_FORMAT = (32, lambda largest: power_of_two_from(largest / 448), to_e4m3)
ENTRY_FORMAT = (16, lambda largest: to_e4m3(largest / 6), to_e2m1)
KEY_FORMAT = (32, lambda largest: power_of_two_from(largest / 6), to_e2m1)


def best(scores, count):
    """A mask of each row's highest finite scores. The earlier of equals wins."""
    ranks = scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return (ranks < count) & (scores > -math.inf)


class Model:
    def __init__(self, config, weights, token_ids, rounds_cache=False):
        self.config, self.weights, self._rounds_cache = config, weights, rounds_cache
        self._token_ids = token_ids + [0] * (config["vocab_size"] - len(token_ids))
        self._is_v4 = config["model_type"] == "deepseek_v4"

    def __getattr__(self, setting):
        return self.config[setting]

    def run(self, tokens):
        tokens, targets, shared = list(tokens), [], {}
        streams, pre = self._embed(tokens)
        for layer in range(self.num_hidden_layers):
            name = f"layers.{layer}."
            if layer in self.config.get("engram_layer_ids", []):
                streams = streams + self._engram(name + "engram.", layer, tokens, streams)
            inputs = streams
            attend = functools.partial(self._attend_causally, name + "attn.", layer, shared)
            streams, pre = self._layer(name, streams, pre, attend, "")
            if layer in self.dspark_target_layer_ids:
                targets.append((streams if self._is_v4 else inputs).mean(1))
        context = self._linear("mtp.0.main_proj", torch.cat(targets, -1), self.hidden_size)
        return Output(self._logits("", streams, pre), self._norm("mtp.0.main_norm", context))

    def draft(self, context, known, drafts):
        """A row of log-probabilities for each draft after `known`, given the drafts before it."""
        noise = [self.dspark_noise_token_id] * (self.dspark_block_size - 1)
        streams, pre = self._embed([known[-1], *noise])
        for stage in range(STAGES):
            name = f"mtp.{stage}."
            attend = functools.partial(
                self._attend_in_block, name + "attn.", context[: len(known) - 1]
            )
            streams, pre = self._layer(name, streams, pre, attend, "" if self._is_v4 else "dspark_")
        first, second = ("markov_w1", "markov_w2") if self._is_v4 else ("embed", "head")
        shape = (self.vocab_size, self.dspark_markov_rank)
        rows = self._weight(f"{name}markov_head.{first}.weight", *shape)[[known[-1], *drafts[:-1]]]
        markov = self._linear(f"{name}markov_head.{second}", rows, self.vocab_size)
        return (self._logits(name, streams, pre) + markov).log_softmax(-1)

    def _weight(self, name, *shape):
        if name not in self.weights:
            self.weights.add(name, shape)
        return self.weights[name]

    def _linear(self, name, x, outputs):
        return linear(x, self._weight(f"{name}.weight", outputs, x.shape[-1]))

    def _rms(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.rms_norm_eps).rsqrt()

    def _norm(self, name, x):
        return self._rms(x) * self._weight(f"{name}.weight", x.shape[-1])

    def _cached(self, x, cache_format):
        if not self._rounds_cache:
            return x
        size, scale_for, round_values = cache_format
        groups = x.unflatten(-1, (-1, size))
        scales = scale_for(groups.abs().amax(-1, keepdim=True))
        return (round_values(groups / scales) * scales).flatten(-2)

    def _embed(self, tokens):
        """The streams, and the weights that collapse them for the first sublayer."""
        rows = self._weight("embed.weight", self.vocab_size, self.hidden_size)[tokens]
        first = torch.eye(self.hc_mult)[0].expand(len(tokens), -1)
        return rows[:, None].expand(-1, self.hc_mult, -1), first

    def _logits(self, name, streams, pre):
        if self._is_v4:
            pre = self._mixes(name + "hc_head", streams, [self.hc_mult])[0].sigmoid() + self.hc_eps
        x = self._norm(name + "norm", torch.einsum("ti,tid->td", pre, streams))
        return self._linear("head", x, self.vocab_size)

    def _mixes(self, name, streams, sizes):
        flat = self._rms(streams.flatten(1))
        mixes = linear(flat, self._weight(f"{name}_fn", sum(sizes), flat.shape[-1]))
        scales = self._weight(f"{name}_scale", len(sizes)).repeat_interleave(torch.tensor(sizes))
        return (scales * mixes + self._weight(f"{name}_base", sum(sizes))).split(sizes, -1)

    def _layer(self, name, streams, lagging, attend, expert_keys):
        count, epsilon = self.hc_mult, self.hc_eps
        moe = functools.partial(self._moe, name + "ffn.", expert_keys)
        for kind, sublayer in (("attn", attend), ("ffn", moe)):
            pre, post, mix = self._mixes(f"{name}hc_{kind}", streams, [count, count, count**2])
            pre = pre.sigmoid() + epsilon
            mix = mix.unflatten(-1, (count, count)).softmax(-1) + epsilon
            for axis in [-2, *[-1, -2] * (self.hc_sinkhorn_iters - 1)]:
                mix = mix / (mix.sum(axis, keepdim=True) + epsilon)
            x = torch.einsum("ti,tid->td", pre if self._is_v4 else lagging, streams)
            added = (
                2
                * post.sigmoid()[..., None]
                * sublayer(self._norm(f"{name}{kind}_norm", x))[:, None]
            )
            streams, lagging = added + torch.einsum("tij,tid->tjd", mix, streams), pre
        return streams, lagging

    def _moe(self, name, keys, x):
        def mlp(name):
            gate, up = (
                self._linear(name + each, x, self.moe_intermediate_size) for each in ("w1", "w3")
            )
            limit = self.swiglu_limit
            gated = silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
            return self._linear(name + "w2", gated, self.hidden_size)

        experts = self.config[keys + "n_routed_experts"]
        scores = softplus(self._linear(name + "gate", x, experts)).sqrt()
        biased = scores + self._weight(name + "gate.bias", experts)
        shares = scores * best(biased, self.config[keys + "num_experts_per_tok"])
        shares = self.routed_scaling_factor * shares / shares.sum(-1, keepdim=True)
        routed = (shares[:, [each]] * mlp(f"{name}experts.{each}.") for each in range(experts))
        return mlp(name + "shared_experts.") + sum(routed)

    def _rotate(self, x, positions, ratio):
        size, base = self.qk_rope_head_dim, self.compress_rope_theta if ratio else self.rope_theta
        pairs = torch.arange(size // 2)
        frequencies = base ** (-2 * pairs / size)
        if ratio:
            trained = self.rope_scaling["original_max_position_embeddings"] / (2 * math.pi)
            low, high = (size * math.log(trained / turns, base) / 2 for turns in (32, 1))
            low, high = max(math.floor(low), 0), min(math.ceil(high), size - 1)
            ramp = ((pairs - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (1 - ramp + ramp / self.rope_scaling["factor"])
        angles = positions.reshape(-1, *[1] * (x.dim() - 1)) * frequencies
        tail = torch.complex(x[..., -size::2].float(), x[..., 1 - size :: 2].float())
        turned = torch.view_as_real(tail * (1j * angles).exp()).flatten(-2)
        return torch.cat([x[..., :-size], turned], -1)

    def _latents(self, name, x, positions, ratio):
        latents = self._norm(name + "kv_norm", self._linear(name + "wkv", x, self.head_dim))
        return self._cached(self._rotate(latents, positions, ratio), WINDOW_FORMAT)

    def _low_queries(self, name, x):
        return self._norm(name + "q_norm", self._linear(name + "wq_a", x, self.q_lora_rank))

    def _attend(self, name, x, positions, ratio, keys, visible):
        heads, size = self.num_attention_heads, self.head_dim
        queries = self._linear(name + "wq_b", self._low_queries(name, x), heads * size)
        queries = queries.unflatten(-1, (heads, size))
        queries = self._rotate(self._rms(queries) if self._is_v4 else queries, positions, ratio)
        scores = (queries @ keys.T / size**0.5).masked_fill(~visible[:, None], -math.inf)
        sinks = self._weight(name + "attn_sink", heads)[:, None].expand(len(x), -1, -1)
        shares = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        groups = self._rotate(shares @ keys, -positions, ratio).reshape(len(x), self.o_groups, -1)
        down = self._weight(
            name + "wo_a.weight", self.o_groups * self.o_lora_rank, groups.shape[-1]
        )
        low = torch.einsum("tgi,goi->tgo", groups, down.unflatten(0, (self.o_groups, -1)))
        return self._linear(name + "wo_b", low.flatten(1), self.hidden_size)

    def _attend_in_block(self, name, context, x):
        positions = torch.arange(len(context) + len(x))
        keys = self._latents(name, torch.cat([context, x]), positions, 0)
        visible = (positions >= len(context) - self.sliding_window).expand(len(x), -1)
        return self._attend(name, x, positions[len(context) :], 0, keys, visible)

    def _attend_causally(self, name, layer, shared, x):
        """`shared` carries entries, index keys and choices from layer to layer."""
        positions, ratio = torch.arange(len(x)), self.compress_ratios[layer]
        keys = self._latents(name, x, positions, ratio)
        distances = positions[:, None] - positions
        visible = (distances >= 0) & (distances < self.sliding_window)
        if ratio:
            if layer in self.kv_source_layer_ids:
                shared.update(self._compress(name, x, ratio))
            if layer in self.index_source_layer_ids:
                self._choose(name, layer, shared, x, ratio)
            keys = torch.cat([keys, shared["entries"]])
            visible = torch.cat([visible, shared["chosen"]], -1)
        return self._attend(name, x, positions, ratio, keys, visible)

    def _compress(self, name, x, ratio):
        runs = x[: len(x) // ratio * ratio].unflatten(0, (len(x) // ratio, ratio))
        values = self._linear(name + "compressor.wkv", runs, self.head_dim)
        if ratio > 1:
            values = values * self._linear(name + "compressor.wgate", runs, self.head_dim).softmax(
                1
            )
        entries = self._norm(name + "compressor.norm", values.sum(1))
        keys = self._linear(name + "indexer.wk", entries, self.index_head_dim)
        keys, firsts = self._norm(name + "indexer.k_norm", keys), ratio * torch.arange(len(runs))
        return {
            "entries": self._cached(self._rotate(entries, firsts, ratio), ENTRY_FORMAT),
            "keys": self._cached(self._rotate(keys, firsts, ratio), KEY_FORMAT),
        }

    def _choose(self, name, layer, shared, x, ratio):
        positions, heads, keys = torch.arange(len(x)), self.index_n_heads, shared["keys"]
        low = self._low_queries(name, x)
        queries = self._linear(name + "indexer.wq_b", low, heads * self.index_head_dim)
        queries = self._rotate(queries.unflatten(-1, (heads, -1)), positions, ratio)
        weights = self._linear(name + "indexer.weights_proj", x, heads)
        scores = torch.einsum("th,the->te", weights, (queries @ keys.T).relu())
        complete = torch.arange(len(keys)) < (positions[:, None] + 1) // ratio
        scores = scores.masked_fill(~(complete & shared.get("candidates", True)), -math.inf)
        shared["chosen"] = best(scores, self.index_topk)
        if layer == self.candidate_source_layer_id:
            size = self.candidate_block_size
            blocks = pad(scores, (0, -len(keys) % size), value=-math.inf)
            blocks = blocks.unflatten(-1, (-1, size)).amax(-1)
            blocks[positions, ((positions + 1) // ratio - 1) // size] = math.inf
            kept = best(blocks, self.candidate_topk_blocks)
            shared["candidates"] = kept.repeat_interleave(size, -1)[:, : len(keys)]

    def _engram(self, name, layer, tokens, streams):
        longest, width = self.engram_max_ngram_size, self.hidden_size
        bound = (2**63 - 1) // self.engram_compressed_vocab_size // 2
        draws = numpy.random.default_rng(10007 * layer).integers(0, bound, longest)
        padded = [self.engram_pad_token_id] * (longest - 1) + tokens
        recent = torch.tensor(self._token_ids)[padded].unfold(0, longest, 1).flip(-1)
        products = (recent * torch.tensor(2 * draws + 1)).unbind(-1)
        hashes = torch.stack(list(itertools.accumulate(products, torch.bitwise_xor))[1:], -1)
        primes = torch.tensor(engram_primes(self.config)[self.engram_layer_ids.index(layer)])
        rows = (
            hashes.repeat_interleave(self.engram_n_heads, -1) % primes + primes.cumsum(0) - primes
        )
        table = self._weight(name + "embed.weight", int(primes.sum()), self.engram_head_dim)
        projected = self._linear(name + "wkv", table[rows].flatten(1), (self.hc_mult + 1) * width)
        keys, value = projected.unflatten(-1, (-1, width)).split([self.hc_mult, 1], 1)
        query_gains, key_gains = (
            self._weight(f"{name}{each}_weight", self.hc_mult, width) for each in "qk"
        )
        products = self._rms(streams) * query_gains * key_gains * self._rms(keys)
        scores = products.sum(-1, keepdim=True) / width**0.5
        return (scores.sign() * scores.abs().clamp(min=1e-6).sqrt()).sigmoid() * value
