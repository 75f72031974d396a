"""The models and the arithmetic of bench/compare, on tiny shapes and without llama.cpp."""

import gguf
import numpy as np
import pytest
import torch
from comparison import report
from comparison.__main__ import take_turns
from comparison.llama import FIRST_SETTINGS, search
from comparison.rows import ROWS, Runner
from comparison.to_gguf import write_gguf
from comparison.to_int4 import round_to_int4
from dummy_models import TINY_QWEN3
from safetensors.numpy import load_file
from seeded_model import SeededModel, bytes_per_token
from server import decode_rate

from tests import quantizers
from tests.serving.harness import wait_until

CONFIG = {**TINY_QWEN3, "num_hidden_layers": 2, "vocab_size": 4096, "num_experts_per_tok": 2}


def unpacked(tensors, module):
    """By compressed-tensors' own reader."""
    helpers = quantizers.library("compressed_tensors.compressors.pack_quantized.helpers")
    shape = torch.Size(tensors[f"{module}weight_shape"])
    codes = helpers.unpack_from_int32(torch.tensor(tensors[f"{module}weight_packed"]), 4, shape)
    return codes.numpy() * tensors[f"{module}weight_scale"].astype(np.float32).repeat(32, -1)


def expert_rows(server):
    lines = server.request("/metrics/experts")[1].splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith("conclave_layer_expert")]


def test_the_gguf_has_the_same_weights_at_the_same_widths(tmp_path):
    SeededModel(CONFIG).write(tmp_path)
    write_gguf(tmp_path, tmp_path / "model.gguf")
    ours = {k: v for path in tmp_path.glob("*.safetensors") for k, v in load_file(path).items()}
    theirs = {each.name: each for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors}

    def values(name, kind):
        tensor = theirs[f"{name}.weight"]
        assert tensor.tensor_type.name == kind
        return gguf.dequantize(tensor.data, tensor.tensor_type)

    layer = "model.layers.1"
    for name, module in {
        "output": "lm_head",
        "token_embd": "model.embed_tokens",
        "blk.1.ffn_gate_inp": f"{layer}.mlp.gate",
    }.items():
        assert np.array_equal(values(name, "F16"), ours[f"{module}.weight"])
    expected = unpacked(ours, f"{layer}.self_attn.o_proj.")
    assert np.array_equal(values("blk.1.attn_output", "Q4_0"), expected)
    for name in ("gate", "up", "down"):
        expected = [unpacked(ours, f"{layer}.mlp.experts.{n}.{name}_proj.") for n in range(16)]
        assert np.array_equal(values(f"blk.1.ffn_{name}_exps", "Q4_0"), expected)


@pytest.mark.parametrize(
    ("experts", "matrix_bytes"),
    [("int4", 2048 * 18 / 32), ("mxfp4", 2048 * 17 / 32), ("fp8", 2052)],
)
def test_a_seeded_model_is_counted_and_routes_widely(conclave, tmp_path, experts, matrix_bytes):
    SeededModel(CONFIG, experts).write(tmp_path)
    attention, router, norms = 64 * (128 + 64 + 64 + 128) * 18 / 32, 16 * 64 * 2, 4 * 64 * 2
    layer = attention + router + norms + 2 * 3 * matrix_bytes
    assert bytes_per_token(tmp_path) == 2 * layer + (4096 + 1 + 1) * 64 * 2

    server = conclave.serve(tmp_path)
    assert len(set(server.complete([1], max_tokens=64)["token_ids"])) > 32
    wait_until(lambda: sum(expert_rows(server)) == 64 * 2 * 2)
    assert sum(rows > 0 for rows in expert_rows(server)) >= 28  # of 32


def test_rounding_to_4_bits_errs_by_half_a_step():
    weight = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    weight[0, :32] = 0
    steps = np.abs(weight).reshape(8, 2, 32).max(-1).repeat(32, -1) / 7.5
    assert np.all(np.abs(unpacked(round_to_int4(weight), "") - weight) <= 0.5001 * steps)


def test_streams_are_timed_only_while_all_decode():
    assert decode_rate([[0, 10, 11, 12, 13], [10, 11, 12, 13, 13.5, 14]]) == 2
    with pytest.raises(RuntimeError, match="never decoded together"):
        decode_rate([[0, 1], [2, 3]])


def test_a_ratio_is_of_medians_and_needs_both_sides():
    rows = {row.name: row for row in ROWS}
    samples = {
        "decode": ([24, 1, 30], [20, 19, 90]),
        "prefill_512": ([140], [100]),
        "memory": ([101], [100]),
        "perplexity": ([7.0], [8.0]),
        "streams_16": ([50],),
    }
    results = {
        side: values
        for name, sides in samples.items()
        for side, values in zip(rows[name].sides, sides, strict=False)
    }
    summary = report.summary(ROWS, results)
    ratios = {"decode": 1.2, "prefill_512": 1.4, "memory": 1.01, "perplexity": 0.875}
    assert summary["ratios"] == ratios
    assert [name for name, met in summary["met"].items() if met] == ["decode"]
    assert report.table(ROWS, results).count("MISSED") == 3


def test_an_engine_that_fails_costs_only_its_own_rows():
    def fail(workload, quantities):
        raise OSError("the disk is full")

    def work(workload, quantities):
        return {quantity: [5.0] for quantity in quantities}

    rows = [row for row in ROWS if row.name in ("decode", "fp8_bandwidth")]
    engines = dict.fromkeys(Runner, work) | {Runner.FP8: fail}
    failed = set()
    results = take_turns({side: 2 for row in rows for side in row.sides}, engines, failed)
    assert failed == {Runner.FP8}
    assert [results[side] for side in rows[0].sides] == [[5, 5], [5, 5]]
    assert report.summary(rows, results)["ratios"] == {"decode": 1}


def test_the_search_for_the_peers_settings_builds_on_each_winner():
    def merit(settings):
        plain, small = "off" in settings["attention"], "256" in settings["batch"]
        return plain + (small if plain else -small)

    best = search(FIRST_SETTINGS, ["attention", "batch"], merit)
    assert best == FIRST_SETTINGS | {"attention": "--flash-attn off", "batch": "--ubatch-size 256"}
