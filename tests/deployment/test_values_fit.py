"""The init container of each GPU values file, on a sparse checkpoint of its model's real size."""

import json
import subprocess

import pytest
import yaml

from bench.dummy_models import V3, V4_FLASH
from bench.hollow_checkpoint import HollowModel, tensor_bytes, write_hollow
from tests.deepseek_releases import v3_shards, v4_flash_shards
from tests.deployment.control_plane import CHART
from tests.deployment.local_node import expand
from tests.published_tensors import write_published


def write_v3(folder):
    shards = v3_shards()
    write_hollow(folder, V3, shards)
    assert sum(tensor_bytes(tensor) for shard in shards for tensor in shard) // 10**9 == 688


def write_v4_flash(folder):
    write_hollow(folder, V4_FLASH, v4_flash_shards(is_base=False))


def write_qwen3_coder(folder):
    HollowModel(awq=True).write(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 262144}))


@pytest.mark.parametrize(
    ("file", "write", "context", "losses"),
    [
        ("values-deepseek-v3.yaml", write_v3, 65536, 1),
        ("values-deepseek-v4-flash.yaml", write_v4_flash, 1 << 20, 2),
        ("values-qwen3-coder-awq.yaml", write_qwen3_coder, 262144, 0),
    ],
)
def test_fits_as_the_manual_says(
    control_plane, build_folder, tmp_path, file, write, context, losses
):
    write(tmp_path)
    report = assert_fits(control_plane, build_folder, tmp_path, file, context, losses)
    assert report["architecture"]["mtp_block"] == ("deepseek" in file)


def test_v41_flash_fits_as_the_manual_says(control_plane, build_folder, tmp_path, real_files):
    write_published(real_files / "DeepSeek-V4.1-Flash", tmp_path)
    file = "values-deepseek-v4.1-flash.yaml"
    report = assert_fits(control_plane, build_folder, tmp_path, file, 1 << 20, 2)
    assert report["architecture"]["dspark"]


def assert_fits(control_plane, build_folder, folder, file, context, losses):
    """Returns the report."""
    rendered = subprocess.check_output(
        control_plane.helm("template", CHART, "--values", CHART / file)
    )
    (deployment,) = (each for each in yaml.safe_load_all(rendered) if each["kind"] == "Deployment")
    (check,) = deployment["spec"]["template"]["spec"]["initContainers"]
    arguments = [expand(word, {}) for word in check["args"]]
    command = [build_folder / "conclave", *arguments, f"--model={folder}", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)

    assert (report["faults"], report["warnings"]) == ([], [])
    assert [notice for notice in report["notices"] if "lowered" in notice] == []
    (device,) = report["devices"]
    assert (device["max_model_len"], device["spare_ranks"]) == (context, losses)
    return report
