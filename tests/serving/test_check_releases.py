"""`conclave check` on the releases with shared caches, sparse MLA or linear attention."""

import json
import re

import pytest

from bench.hollow_checkpoint import tensor_bytes, write_hollow
from tests import tiny_models
from tests.published_tensors import write_published

UNUSED = r"visual\.|^vision\.|^aligner\.|^image_|bias_vl|confidence_head"
TABLES = r"engram\.embed\.|\.shard_\d+\."


@pytest.mark.parametrize(
    ("name", "method", "context"),
    [
        ("DeepSeek-V4.1-Flash", "dspark", 2**20),
        ("GLM-5.3-Flash", "mtp", 2**20),
        ("Qwen3.8-Flash-Next", "mtp", 2**18),
    ],
)
def test_every_tensor_is_accounted_for_on_8_h20s(
    check, real_files, tmp_path, name, method, context
):
    tensors = write_published(real_files / name, tmp_path)

    def matching(pattern):
        return [tensor for tensor in tensors if re.search(pattern, tensor[0])]

    def size(pattern):
        return sum(map(tensor_bytes, matching(pattern)))

    flags = ("--gpu", "h20", "--data-parallel-size", 8, "--kv-cache-dtype", "fp8")
    report = check(tmp_path, *flags, "--speculative-config", json.dumps({"method": method}))
    assert (report["faults"], report["warnings"]) == ([], [])
    notices = "\n".join(report["notices"])
    counts = re.findall(r"set aside (\d+) tensor|\(and (\d+) more like it\)", notices)
    assert sum(int(whole or int(more) + 1) for whole, more in counts) == len(matching(UNUSED))

    rank, experts = report["rank"], size(r"\.experts\.")
    assert (rank["expert_bytes"], rank["host_table_bytes"]) == (experts // 8, size(TABLES))
    replicated = size("") - size(UNUSED) - size(TABLES) - experts
    assert rank["weight_bytes"] == replicated + experts // 8
    (h20,) = report["devices"]
    assert (h20["max_model_len"], h20["spare_ranks"] > 0) == (context, True)


def test_v41s_fp8_cache_has_the_size_that_deepseek_gives(check, real_files):
    report = check(real_files / "DeepSeek-V4.1-Flash", "--kv-cache-dtype", "fp8")
    assert report["rank"]["kv_bytes_per_token"] == 890


@pytest.mark.parametrize(
    "name",
    [
        "DeepSeek-V3.2",
        "GLM-4.7-Flash",
        "GLM-5-FP8",
        "GLM-5.2-FP8",
        "MiniMax-M2.5",
        "Qwen3-Next-80B-A3B-Instruct",
        "Qwen3.5-35B-A3B",
        "Qwen3.6-35B-A3B-NVFP4",
        "gemma-4-26B-A4B",
        "gpt-oss-20b",
    ],
)
def test_a_published_config_calls_for_the_tensors_of_transformers(
    check, real_files, tmp_path, name
):
    import torch
    from transformers import AutoConfig

    assert check(real_files / name)["warnings"] == []
    config = AutoConfig.from_pretrained(real_files / name, trust_remote_code=False)
    with torch.device("meta"):
        model = tiny_models.model_class(config).from_config(config, trust_remote_code=False)
    tensors = [(name, "BF16", list(weight.shape)) for name, weight in model.state_dict().items()]
    write_hollow(tmp_path, json.loads((real_files / name / "config.json").read_text()), [tensors])
    assert check(tmp_path)["faults"] == []
