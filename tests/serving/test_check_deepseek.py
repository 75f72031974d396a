"""`conclave check` on DeepSeek's releases, as sparse files of their real size."""

import gzip
import json

import pytest

from bench.dummy_models import V3, V4_FLASH
from bench.hollow_checkpoint import tensor_bytes, write_hollow
from tests import tiny_models
from tests.deepseek_releases import (
    v2_marlin_shards,
    v3_shards,
    v4_flash_dspark_shards,
    v4_flash_shards,
)


def total_bytes(shards, is_wanted=lambda name: True):
    return sum(tensor_bytes(tensor) for shard in shards for tensor in shard if is_wanted(tensor[0]))


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def on_h20(check, folder, ranks, *flags):
    report = check(folder, "--gpu", "h20", "--data-parallel-size", ranks, *flags)
    assert (report["faults"], report["warnings"]) == ([], [])
    return report


@pytest.mark.parametrize(("expert_type", "gigabytes"), [("fp4", 159.6), ("fp8", 292.6)])
def test_accounts_for_all_of_v4_flash(check, tmp_path, expert_type, gigabytes):
    shards = v4_flash_shards(is_base=expert_type == "fp8")
    assert write_hollow(tmp_path, {**V4_FLASH, "expert_dtype": expert_type}, shards) == 69187
    assert round(total_bytes(shards) / 1e9, 1) == gigabytes
    *model, block = shards
    experts = total_bytes(model, lambda name: ".experts." in name)
    # The tables of experts are stored in 64 bits, and held in 32.
    replicated = total_bytes(model) - experts - total_bytes(model, lambda n: "tid2eid" in n) // 2

    for ranks in (4, 8):
        report = on_h20(check, tmp_path, ranks, "--kv-cache-dtype", "fp8")
        notices = "".join(report["notices"])
        assert f"set aside {len(block)} tensors under mtp.*" in notices
        assert "--block-size is raised from 16 to 128" in notices
        assert report["rank"]["expert_bytes"] == experts // ranks
        assert report["rank"]["weight_bytes"] == replicated + experts // ranks
        assert 3850 <= report["rank"]["kv_bytes_per_token"] <= 4000
        (h20,) = report["devices"]
        cache = h20["kv_cache_tokens"] * report["rank"]["kv_bytes_per_token"]
        assert (
            report["rank"]["weight_bytes"] + h20["activation_bytes"] + cache <= h20["usable_bytes"]
        )
        assert h20["max_model_len"] > 500_000


def test_steps_that_do_not_fit_beside_flash_base_are_lowered(check, tmp_path):
    write_hollow(tmp_path, {**V4_FLASH, "expert_dtype": "fp8"}, v4_flash_shards(is_base=True))
    flags = "--kv-cache-dtype fp8 --block-size 256 --max-num-seqs 12 --max-num-batched-tokens 65536"
    report = check(tmp_path, "--data-parallel-size", 4, *flags.split())
    assert [notice for notice in report["notices"] if "lowered" in notice] == [
        "on h20, --max-num-batched-tokens is lowered to 4096"
    ]
    assert [device["max_model_len"] for device in report["devices"][:3]] == [2**20, 2**20, 0]


def test_v3_fits_16_h800s_at_the_default_flags(check, tmp_path):
    write_hollow(tmp_path, V3, v3_shards())
    flags = ("--gpu", "h800", "--data-parallel-size", 16)
    report = check(tmp_path, *flags)
    (h800,) = report["devices"]
    assert (h800["max_num_batched_tokens"], h800["spare_ranks"]) == (2048, 1)
    assert check(tmp_path, *flags, "--spare-ranks", 0)["devices"][0]["max_model_len"] > 100_000
    cache = h800["kv_cache_tokens"] * 61 * 576 * 2
    assert report["rank"]["weight_bytes"] + h800["activation_bytes"] + cache <= h800["usable_bytes"]
    estimated = check(tmp_path / "config.json", *flags)["rank"]["weight_bytes"]
    assert estimated == pytest.approx(report["rank"]["weight_bytes"], rel=1e-3)


MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')


def test_flash_base_fits_four_h20s_with_its_mtp_block(check, tmp_path):
    shards = v4_flash_shards(is_base=True)
    write_hollow(tmp_path, {**V4_FLASH, "expert_dtype": "fp8"}, shards)
    flags = "--kv-cache-dtype fp8 --block-size 256 --max-num-seqs 12 --max-num-batched-tokens 16384"
    without, report = (on_h20(check, tmp_path, 4, *flags.split(), *more) for more in ((), MTP))
    assert "set aside" not in "".join(report["notices"])
    block, experts = total_bytes(shards[-1:]), total_bytes(shards[-1:], lambda n: ".experts." in n)
    added = report["rank"]["weight_bytes"] - without["rank"]["weight_bytes"]
    assert added == block - experts + experts // 4
    assert report["devices"][0]["max_model_len"] > 100_000


def test_flash_0731s_dspark_has_the_names_of_a_published_index(check, real_files, tmp_path):
    file = real_files / "DeepSeek-V4-Flash-0731-REAP160" / "model.safetensors.index.json.gz"
    published = json.loads(gzip.decompress(file.read_bytes()))["weight_map"]
    shards = v4_flash_shards(is_base=False)[:-1] + v4_flash_dspark_shards()
    shards = [[each for each in shard if each[0] in published] for shard in shards]
    shards = [
        [
            (
                name,
                dtype,
                [160, *shape[1:]] if name.endswith((".gate.weight", ".gate.bias")) else shape,
            )
            for name, dtype, shape in shard
        ]
        for shard in shards
    ]
    assert write_hollow(tmp_path, read_config(file.parent), shards) == len(published)
    report = on_h20(check, tmp_path, 8, "--speculative-config", '{"method": "dspark"}')
    assert (report["architecture"]["dspark"], report["architecture"]["mtp_block"]) == (True, False)
    assert (
        report["rank"]["expert_bytes"] == total_bytes(shards, lambda name: ".experts." in name) // 8
    )


def test_a_wrong_expert_type_is_one_warning(check, tmp_path):
    config = {**V4_FLASH, "num_hidden_layers": 3}
    shards = v4_flash_shards(is_base=True)
    write_hollow(tmp_path, config, shards[:4] + shards[-2:])
    report = check(tmp_path)
    (warning,) = report["warnings"]
    assert report["loadable"]
    assert "stored as FP8, though expert_dtype in config.json says fp4" in warning


def test_accounts_for_all_of_the_pruned_v2_in_marlin(check, real_files, tmp_path):
    shards = v2_marlin_shards()
    write_hollow(tmp_path, read_config(real_files / "DeepSeek-V2-AWQ-Marlin"), shards)
    experts = total_bytes(shards, lambda name: ".experts." in name)
    # Half of kv_b_proj becomes bfloat16.
    decoding = 60 * 128 * 128 * 512 * 2 - total_bytes(shards, lambda name: "kv_b_" in name) // 2
    for ranks in (4, 8):
        report = on_h20(check, tmp_path, ranks)
        assert report["notices"] == []
        assert report["rank"]["expert_bytes"] == experts // ranks
        replicated = report["rank"]["weight_bytes"] - experts // ranks
        assert replicated == total_bytes(shards) - experts + decoding
        assert report["rank"]["kv_bytes_per_token"] == 60 * 576 * 2


def test_the_names_are_those_of_a_published_index(real_files):
    file = real_files / "DeepSeek-V4-Flash-0731-REAP160" / "model.safetensors.index.json.gz"
    published = json.loads(gzip.decompress(file.read_bytes()))["weight_map"]
    pruned = {str(expert) for expert in range(160, 256)}
    ours = {name for shard in v4_flash_shards(is_base=False)[:-1] for name, _, _ in shard}
    assert {name for name in published if not name.startswith("mtp.")} == {
        name for name in ours if pruned.isdisjoint(name.split("."))
    }


@pytest.mark.parametrize(
    "name",
    [
        "DeepSeek-R1",
        "DeepSeek-V2-Lite",
        "DeepSeek-V3",
        "DeepSeek-V3.1-NVFP4",
        "DeepSeek-V4-Flash",
        "DeepSeek-V4-Flash-0731",
        "DeepSeek-V4-Flash-0731-REAP160",
        "DeepSeek-V4-Flash-NVFP4",
        "DeepSeek-V4-Pro",
        "Kimi-K2.5",
    ],
)
def test_a_published_config_calls_for_the_tensors_of_transformers(
    check, real_files, tmp_path, name
):
    import torch
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(real_files / name, trust_remote_code=False)
    with torch.device("meta"):
        model = tiny_models.model_class(config).from_config(config, trust_remote_code=False)
    tensors = [
        (name, "BF16" if weight.is_floating_point() else "I64", list(weight.shape))
        for name, weight in model.state_dict().items()
    ]
    write_hollow(tmp_path, read_config(real_files / name), [tensors])
    report = check(tmp_path)
    assert report["faults"] == []
    assert (
        report["architecture"]["max_positions"] == config.get_text_config().max_position_embeddings
    )


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        ("DeepSeek-V2-AWQ-Marlin", v2_marlin_shards),
        ("DeepSeek-V3", v3_shards),
        ("DeepSeek-V4-Flash", lambda: v4_flash_shards(is_base=False)),
    ],
)
def test_a_published_config_alone_gives_the_size_of_its_tensors(
    check, real_files, tmp_path, name, shards
):
    write_hollow(tmp_path, read_config(real_files / name), shards())
    whole, alone = (
        check(model, "--data-parallel-size", 8) for model in (tmp_path, real_files / name)
    )
    for size in ("weight_bytes", "expert_bytes", "kv_bytes_per_token"):
        assert alone["rank"][size] == pytest.approx(whole["rank"][size], rel=0.01)


@pytest.mark.parametrize(
    ("name", "bits", "is_attention_quantized"),
    [
        ("DeepSeek-V3.1-NVFP4", 4 + 8 / 16, False),
        ("Kimi-K2.5", 4 + 16 / 32, False),
        ("DeepSeek-R1", 8, True),
    ],
)
def test_a_config_alone_gives_each_module_its_own_width(
    check, real_files, name, bits, is_attention_quantized
):
    report = check(real_files / name)
    model = report["architecture"]
    layers = 60 if "Kimi" in name else 58
    experts = layers * model["experts"] * 3 * 2048 * 7168
    assert report["rank"]["expert_bytes"] == pytest.approx(experts * bits / 8, rel=1e-3)
    # The embedding, the head and the routers are never quantized.
    (floats,) = (use for use in report["formats"] if use["format"].startswith("bfloat16"))
    assert (floats["matrices"] == 2 + layers) == is_attention_quantized


def test_kimi_k2_is_a_v3(check, real_files, tmp_path):
    config = read_config(real_files / "Kimi-K2.5")["text_config"]
    write_hollow(tmp_path, config, [])
    assert check(tmp_path, "--load-format", "dummy")["architecture"]["family"] == "DeepSeek V3"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"compress_ratios": [0, 2] * 22}, "compress_ratios: expected only 0, 4 and 128"),
        ({"compress_ratios": [0, 4]}, "compress_ratios: expected an entry for each of 43"),
        ({"qk_rope_head_dim": 514}, "qk_rope_head_dim: expected an even number"),
        ({"index_head_dim": 32}, "index_head_dim: expected at least the 64"),
        ({"o_groups": 7}, "o_groups: expected a divisor"),
        ({"hc_mult": 9}, "hc_mult: expected a whole number from 1 to 8"),
        ({"norm_topk_prob": False}, "norm_topk_prob: expected true"),
        ({"rope_scaling": {**V4_FLASH["rope_scaling"], "attention_factor": 1.3}}, "expected 1"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(check, tmp_path, settings, words):
    write_hollow(tmp_path, V4_FLASH | settings, [])
    (fault,) = check(tmp_path, "--load-format", "dummy")["faults"]
    assert words in fault
