"""The model of docs/ceilings.md, against published figures and a simulation of the routing."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from bench import ceilings
from bench.ceilings import H20, H800, Step, v3, v4_flash

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("model", "total", "active"), [(v3(1), 671, 37), (v4_flash(1), 284, 13)])
def test_billions_of_parameters_are_the_published_ones(model, total, active):
    assert round((model.parameters() + model.embedding.count) / 1e9) == total
    assert round(model.parameters(model.chosen) / 1e9) == active


def test_v4_flash_has_the_bytes_of_its_release():
    # Sums over the safetensors headers of V4-Flash-0731, without its draft stages.
    routed, everything = 147_169_738_752, 166_878_536_440 - 10_862_838_300
    model = v4_flash(1)
    assert model.moe_layers * ceilings.EXPERTS * model.expert.bytes == routed
    replicated = sum(weights.bytes for weights in (*model.replicated, model.embedding))
    # Norms, biases and the tables of hashed routing are left out.
    assert replicated == pytest.approx(everything - routed, rel=0.005)


@pytest.mark.parametrize("ranks", [16, 144])
def test_an_exact_exchange_takes_as_long_as_simulated_rows_do(ranks):
    step = Step(v3(5000), H800, ranks, streams=400, max_padded_bytes=0)
    draw = random.Random(0)
    # Rank 0 holds the first experts, and its peers on other machines send it the rows they need.
    rows = sum(min(draw.sample(range(256), 8)) < step.experts for _ in range(400 * (ranks - 8)))
    row_bytes = 64 + 4 * 56 + 7168 + 2 * 7168
    assert step.exchange_seconds() == pytest.approx(58 * rows * row_bytes / 50e9, rel=0.05)


def test_a_padded_exchange_sends_every_row_to_every_peer_up_to_its_limit():
    step = Step(v4_flash(5000), H20, ranks=8, streams=10)
    assert step.exchange_seconds() == pytest.approx(43 * 7 * 10 * (48 + 4 * 4096) / 450e9)
    assert Step(v3(5000), H800, 32, streams=256).is_padded()
    assert Step(v3(5000), H800, 144, streams=86).is_padded()
    assert not Step(v3(5000), H800, 144, streams=87).is_padded()


def test_two_stages_cross_to_each_machine_once_and_then_share_inside_it():
    step = Step(v3(5000), H800, ranks=32, streams=1)
    # A rank sends its row to 3 machines, and then the 4 of its rail to 7 neighbours.
    each = 3 / 50e9 + 4 * 7 / 200e9
    assert step.exchange_seconds() == pytest.approx(58 * (7456 + 14336) * each)


def test_the_docs_show_what_the_script_prints():
    table = subprocess.check_output([sys.executable, ROOT / "bench/ceilings.py"], text=True)
    assert table in (ROOT / "docs/ceilings.md").read_text()
