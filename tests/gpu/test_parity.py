"""The parity of scripts/gpu-check passes a sound build, and fails faults that harm few tokens."""

import shutil
import subprocess

import pytest
from gpu_checks import parity
from reference_models import write_model
from safetensors.torch import load_file, save_file

from tests.gpu.harness import SLOW_LAYERS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model("glm4-moe", tmp_path_factory.mktemp("parity"))


def judge(binary, model):
    judgement = parity.check(binary, model, "--device", "cuda", *SLOW_LAYERS)
    print(judgement)
    return judgement


def test_a_sound_build_passes(emulated, model):
    assert judge(emulated, model).passed


def test_a_fault_in_one_expert_fails_though_the_median_passes(emulated, model, tmp_path):
    harmed = shutil.copytree(model, tmp_path / "harmed")
    weights = load_file(harmed / "model.safetensors")
    weights["model.layers.2.mlp.experts.5.down_proj.weight"].zero_()
    save_file(weights, harmed / "model.safetensors")
    judgement = judge(emulated, harmed)
    assert judgement.median < parity.MEDIAN_ERROR
    assert not judgement.passed


@pytest.mark.full
def test_a_fault_in_a_late_split_fails_though_the_median_passes(emulated, build_folder, model):
    mutant = emulated.with_name("conclave_losing_splits")
    subprocess.run(["cmake", "--build", build_folder, "--target", mutant.name], check=True)
    judgement = judge(mutant, model)
    assert judgement.median < parity.MEDIAN_ERROR
    assert not judgement.passed
    assert judgement.where.startswith(f"from token {2 * parity.SPLIT_TOKENS}")
