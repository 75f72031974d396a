"""--hf-overrides serves a checkpoint as if its config.json had been edited."""

import json
import shutil

import pytest

from tests.serving.harness import random_tokens

YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 2048}
LINEAR = {"rope_type": "linear", "factor": 3.0}


def edited(folder, copy, edit):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    edit(config)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def in_text_model(config):
    config["text_config"]["rope_parameters"]["full_attention"].update(LINEAR)


@pytest.mark.parametrize(
    ("case", "flags", "edit"),
    [
        (
            "qwen3.5-moe",
            ["--hf-overrides", json.dumps({"rope_scaling": YARN})],
            lambda config: config["rope_parameters"].update(YARN),
        ),
        (
            "qwen3.5-moe",
            ["--hf-overrides", json.dumps({"rope_parameters": YARN})],
            lambda config: config["rope_parameters"].update(YARN),
        ),
        (
            "gemma3",
            ["--hf-overrides.text_config.rope_parameters.full_attention.factor", "3.0"],
            in_text_model,
        ),
        (
            "gemma3",
            ["--json-model-override-args", '{"sliding_window": 5}'],
            lambda config: config["text_config"].update(sliding_window=5),
        ),
    ],
)
def test_every_rank_serves_the_changed_model(conclave, tiny_model, tmp_path, case, flags, edit):
    def answer(*arguments):
        return conclave.serve(*arguments, ranks=2).complete(
            random_tokens(40), max_tokens=3, logprobs=0
        )

    folder = tiny_model(case)
    assert answer(folder, *flags) == answer(edited(folder, tmp_path / "m", edit)) != answer(folder)


def test_new_rope_settings_replace_those_under_the_older_name(check, tiny_model, tmp_path):
    scaling = {"rope_scaling": YARN | {"factor": 2.0}}
    folder = edited(tiny_model("qwen3"), tmp_path / "m", lambda config: config.update(scaling))
    for model in (folder, folder / "config.json"):
        report = check(model, "--hf-overrides", json.dumps({"rope_parameters": YARN}))
        assert report["architecture"]["max_positions"] == 16 * 2048


def test_layers_that_are_told_to_share_a_choice_leave_their_indexers(check, tiny_model):
    report = check(tiny_model("deepseek-v32"), "--hf-overrides", '{"index_topk_pattern": "FSF"}')
    assert report["faults"] == []
    assert "model.layers.1.self_attn.indexer.*: the layer uses an" in "".join(report["notices"])


def test_a_wrong_override_is_named(conclave, check, tiny_model):
    (fault,) = check(tiny_model("qwen3"), "--hf-overrides", '{"hidden_size": "wide"}')["faults"]
    assert fault.startswith("config.json with --hf-overrides: hidden_size: expected")
    (fault,) = check(tiny_model("gemma3"), "--hf-overrides", '{"text_config": 1}')["faults"]
    assert "the override of text_config must be an object" in fault
    assert conclave.run("check", tiny_model("qwen3"), "--hf-overrides", "[]").returncode == 2
