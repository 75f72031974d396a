"""A label is set aside only where it cannot be that of another model."""

import json
import subprocess

import pytest
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

from tests import tiny_recipes

SERVED = {recipe.model_type for recipe in tiny_recipes.RECIPES.values()} & CLASSES.keys()
SERVED |= {"ministral", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "qwen4_exp"}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.fixture
def check(build_folder, tmp_path):
    def check(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        command = [build_folder / "conclave", "check", tmp_path, "--json"]
        return json.loads(subprocess.run(command, capture_output=True, timeout=50).stdout)

    return check


def test_no_model_of_transformers_passes_for_llama(probe, tmp_path):
    for model_type in CLASSES.keys() - SERVED:
        for label in ({"model_type": model_type}, {"architectures": [CLASSES[model_type]]}):
            (tmp_path / "config.json").write_text(json.dumps(LLAMA | label))
            said = subprocess.run([probe, "open", tmp_path], capture_output=True, text=True).stderr
            assert "That is another model" in said or "a family other than" in said, label


def assert_renaming_is_harmless(check, config):
    original = check(config)
    for label in ({"model_type": "my_tune"}, {"architectures": ["MyTuneForCausalLM"]}):
        assert check(config | label)["faults"] == original["faults"]


@pytest.mark.parametrize("model_type", sorted(SERVED))
def test_what_transformers_saves_may_be_renamed(check, model_type):
    config = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    assert_renaming_is_harmless(check, config | {"architectures": [CLASSES[model_type]]})


def test_published_configs_may_be_renamed(check, real_files):
    configs = [json.loads(file.read_text()) for file in real_files.glob("*/config.json")]
    served = [config for config in configs if not check(config)["faults"]]
    assert served
    for config in served:
        assert_renaming_is_harmless(check, config)


@pytest.mark.parametrize("is_interleaved", [True, False])
def test_a_pairing_that_is_not_the_familys_is_a_warning(check, is_interleaved):
    warnings = check({"model_type": "glm4", "rope_interleaved": is_interleaved})["warnings"]
    assert any("rope_interleaved" in line for line in warnings) != is_interleaved
