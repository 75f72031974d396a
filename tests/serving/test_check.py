"""`conclave check` on folders: its report, its verdict on memory, and hostile files."""

import json
import os
import shutil

import pytest

from bench.hollow_checkpoint import HollowModel
from tests.text.tiktoken_folder import write_tiktoken

# Qwen3-30B-A3B's published number of parameters, and those of one expert, at 2 bytes each.
MODEL_BYTES = 30_532_122_624 * 2
EXPERT_BYTES = 3 * 2048 * 768 * 2


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    HollowModel().write(folder)
    return folder


@pytest.fixture
def small(tmp_path):
    HollowModel(layers=2, experts=8).write(tmp_path / "model")
    return tmp_path / "model"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_describes_the_model_and_its_formats(check, large):
    report = check(large)
    assert report["architecture"] == {
        "family": "Qwen3-MoE",
        "layers": 48,
        "mtp_block": False,
        "dspark": False,
        "experts": 128,
        "experts_per_token": 8,
        "max_positions": 40960,
    }
    experts = {"kind": "experts", "format": "float16", "matrices": 48 * 128 * 3}
    assert {**experts, "bytes": 48 * 128 * EXPERT_BYTES} in report["formats"]
    assert report["rank"]["weight_bytes"] == MODEL_BYTES
    assert report["rank"]["kv_bytes_per_token"] == 48 * 2 * 4 * 128 * 2
    names = [device["device"] for device in report["devices"]]
    assert names == ["h20", "h20-141g", "h800", "h100", "h200", "a100", "a100-40g", "cpu"]


@pytest.mark.parametrize(("ranks", "group", "experts"), [(8, 8, 768), (8, 2, 3072), (7, 7, 878)])
def test_counts_the_experts_of_the_fullest_rank(check, large, ranks, group, experts):
    rank = check(large, "--data-parallel-size", ranks, "--expert-parallel-size", group)["rank"]
    assert rank["expert_bytes"] == experts * EXPERT_BYTES
    assert rank["weight_bytes"] == MODEL_BYTES - (48 * 128 - experts) * EXPERT_BYTES


def test_the_cache_takes_what_the_weights_leave(check, large):
    (h100,) = check(large, "--gpu", "H100")["devices"]
    assert h100["usable_bytes"] == pytest.approx((0.9 * 79.1 - 1) * 2**30, rel=1e-3)
    left = h100["usable_bytes"] - MODEL_BYTES - h100["activation_bytes"]
    assert h100["kv_cache_tokens"] == left // (16 * 98304) * 16
    assert h100["max_model_len"] == 40960
    assert h100["requests_at_once"] == [
        {"tokens": length, "requests": h100["kv_cache_tokens"] // length}
        for length in (40960, 4096)
    ]


def test_counts_the_page_tables_and_the_slots(check, large):
    def working_bytes(sequences):
        report = check(large, "--gpu", "h200", "--max-num-seqs", sequences)
        return report["devices"][0]["activation_bytes"]

    # A sequence lists a page of 16 tokens in 4 bytes. For each token of the vocabulary it has a
    # count, a bias and a bit in each of nine masks. Five arrays are rounded up to 256 bytes.
    each = (working_bytes(2000) - working_bytes(1000)) / 1000
    assert 0 <= each - (40960 // 16 * 4 + 151936 * (4 + 4 + 9 / 8)) < 5 * 256


@pytest.mark.parametrize(
    ("gpu", "name", "gib"),
    [
        ("A100", "a100", 79.09),
        ("a100-40g", "a100-40g", 39.36),
        ("48", "48 GiB", 48),
        ("44.5GiB", "44.5 GiB", 44.5),
        ("24 GB", "24 GiB", 24),
    ],
)
def test_takes_a_card_by_name_or_by_size(check, small, gpu, name, gib):
    (device,) = check(small, "--gpu", gpu)["devices"]
    assert device["device"] == name
    assert device["usable_bytes"] == pytest.approx((0.9 * gib - 1) * 2**30, rel=1e-3)


@pytest.mark.parametrize("gpu", ["b200", "0", "-4", "nan", "inf", "1e9", "48MiB", ""])
def test_says_which_cards_it_knows(conclave, small, gpu):
    result = conclave.run("check", small, f"--gpu={gpu}")
    assert result.returncode == 2
    assert "a100-40g, or a size in GiB" in result.stderr


def test_spare_ranks_take_their_room_from_the_cache(check, large):
    def on_h100s(ranks, *flags):
        report = check(large, "--gpu", "h100", "--data-parallel-size", ranks, *flags)
        return report["devices"][0]

    none, default, two = (on_h100s(4, "--spare-ranks", n) for n in (0, "auto", 2))
    assert [fit["spare_ranks"] for fit in (none, default, two)] == [0, 1, 2]
    for fit, experts in ((default, 43), (two, 64)):
        reserve = 48 * (experts - 32) * EXPERT_BYTES
        assert none["kv_cache_tokens"] - fit["kv_cache_tokens"] == pytest.approx(
            reserve / 98304, abs=16
        )
    # What a small cache leaves over is room too.
    assert on_h100s(4, "--kv-cache-tokens", "32K")["spare_ranks"] == 3
    assert on_h100s(1, "--spare-ranks", 1)["spare_ranks"] == 0

    tight = ("--gpu-memory-utilization", 0.6)
    assert (on_h100s(2, *tight)["fits"], on_h100s(2, *tight)["spare_ranks"]) == (True, 0)
    assert "with --spare-ranks 1" in on_h100s(2, *tight, "--spare-ranks", 1)["reason"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu-memory-utilization 0.25", "the weights take"),
        ("--gpu-memory-utilization 0.75 --max-model-len 40K", "lower --max-model-len"),
        ("--kv-cache-tokens 600k", "lower --kv-cache-tokens"),
    ],
)
def test_advises_the_smallest_rank_count_that_fits(check, large, flags, words):
    def on_ranks(count):
        return check(large, "--gpu", "h800", "--data-parallel-size", count, *flags.split())

    report = on_ranks(1)
    count = report["devices"][0]["ranks_that_fit"]
    (fault,) = report["faults"]
    assert words in fault
    assert f"an EP group of {count} ranks" in fault
    assert on_ranks(count)["loadable"]
    assert not on_ranks(count - 1)["loadable"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        # 56.9 GiB of weights, and 96 KiB for each token.
        ("--gpu 48 --data-parallel-size 4 --expert-parallel-size 1", "--expert-parallel-size 2"),
        ("--gpu 63", "--gpu-memory-utilization 0.95"),
        ("--gpu h100 --kv-cache-tokens 600k", "--kv-cache-tokens auto"),
        ("--gpu 64 --gpu-memory-utilization 0.95 --max-model-len 40K", "--kv-cache-dtype fp8"),
        ("--gpu 64 --max-model-len 40K", "--gpu-memory-utilization 0.95 --kv-cache-dtype fp8"),
        ("--gpu 48 --data-parallel-size 2 --spare-ranks 1", "--spare-ranks auto"),
        (
            "--gpu 62 --gpu-memory-utilization 0.95 --max-model-len 40K --max-num-seqs 64",
            "--max-model-len auto",
        ),
        ("--gpu 24", "--data-parallel-size 4"),
        ("--gpu 25", "--data-parallel-size 3 --gpu-memory-utilization 0.95"),
        ("--gpu 24 --expert-parallel-size 1", "--data-parallel-size 4 --expert-parallel-size 4"),
    ],
)
def test_advises_the_cheapest_change_and_it_fits(check, large, flags, advice):
    report = check(large, *flags.split())
    assert not report["loadable"]
    assert report["devices"][0]["advice"] == advice.split()
    (followed,) = check(large, *flags.split(), *advice.split())["devices"]
    assert followed["max_model_len"] >= 4096
    cache, step = followed["kv_cache_tokens"], followed["max_num_batched_tokens"]
    assert f"(a KV cache of {cache} tokens, in steps of {step})" in report["faults"][0]


@pytest.mark.parametrize(
    "layout",
    [
        "-tp 2",
        "-tp 1 -pp 2",
        "--tp 2 --dp 2 --enable-dp-attention",
        "--tp 2 --attn-dp-size 2",
        "--tp 2 --dp 2",
    ],
)
def test_advice_on_ranks_holds_on_the_peers_command_lines(check, large, layout):
    flags = ("--gpu", 24, "--model-path" if "--tp" in layout else "--model", large, *layout.split())
    advice = check(*flags)["devices"][0]["advice"]
    followed = check(*flags, *advice)
    assert followed["loadable"]
    assert (followed["rank"]["data_parallel_size"], followed["rank"]["expert_parallel_size"]) == (
        4,
        4,
    )


def test_a_model_that_barely_fits_passes_with_advice(check, large):
    report = check(large, "--gpu", 64.6)
    (device,) = report["devices"]
    assert device["fits"]
    assert device["max_model_len"] < 4096
    assert device["advice"] == ["--gpu-memory-utilization", "0.95"]
    assert "barely fits" in "".join(report["notices"])
    assert check(large, "--gpu", 64.6, *device["advice"])["devices"][0]["advice"] == []


def test_a_step_that_was_asked_for_is_lowered_only_if_it_does_not_fit(check, large):
    def step(gib, *flags):
        return check(large, "--gpu", gib, *flags)["devices"][0]["max_num_batched_tokens"]

    assert step(80) == 4096
    assert step(64.75) < 4096 == step(64.75, "--max-num-batched-tokens", 4096)
    assert step(64.45, "--max-num-batched-tokens", 4096) < 4096


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-lora",
        "--no-such-flag 3",
        "--no-such-switch",
        "--block-size 17",
        "--gpu b200",
        '--speculative-config {"method":"eagle3"}',
    ],
)
def test_reports_a_models_faults_before_a_flags(check, conclave, small, flags):
    assert conclave.run("check", small, *flags.split()).returncode == 2
    edit_config(small, architectures=["NewForCausalLM"], model_type="new")
    for words in (
        [small, *flags.split()],
        [*flags.split(), small],
        [*flags.split(), "--model", small],
    ):
        of_model, of_flag = check(*words)["faults"]
        assert "NewForCausalLM" in of_model
        assert flags.split()[0] in of_flag


def test_reports_a_models_faults_before_a_missing_template(check, small):
    (small / "model-00002-of-00003.safetensors").unlink()
    assert "model-00002" in check(small, "--chat-template", "/nowhere")["faults"][0]


@pytest.mark.parametrize("awq", [False, True])
def test_plans_from_a_config_alone_as_from_the_checkpoint(check, tmp_path, awq):
    whole, alone = tmp_path / "whole", tmp_path / "alone"
    HollowModel(awq=awq).write(whole)
    alone.mkdir()
    shutil.copy(whole / "config.json", alone)
    flags = ("--gpu", "h100", "--data-parallel-size", 2)
    expected = check(whole, *flags)
    assert not expected["from_config_alone"]
    for model in (alone, alone / "config.json", whole / "config.json"):
        report = check(model, *flags)
        assert (report["from_config_alone"], report["loadable"]) == (True, True)
        assert "estimated from config.json alone" in "".join(report["notices"])
        for size in ("weight_bytes", "expert_bytes", "kv_bytes_per_token"):
            assert report["rank"][size] == pytest.approx(expected["rank"][size], rel=1e-3)

    # With a tokenizer, it is a download that has stopped short.
    shutil.copy(whole / "tokenizer.json", alone)
    assert "found none" in check(alone)["faults"][0]


def test_only_a_named_gpu_can_fail_it(check, small):
    assert check(small, "--dtype", "float32")["loadable"]
    assert "no float32" in check(small, "--dtype", "float32", "--gpu", "h20")["faults"][0]
    assert "no number of such ranks" in "".join(check(small, "--gpu", 1)["faults"])


def test_refuses_the_flags_that_serve_would(check, small):
    report = check(small, "--max-model-len", "1M")
    assert "allows at most 40960" in report["faults"][0]
    assert (report["architecture"]["layers"], report["rank"]) == (2, None)


def test_agrees_with_a_running_server(check, conclave, model):
    # So many sequences could fill any machine, which makes its memory the limit.
    flags = ("--max-num-seqs", 65536, "--kv-cache-dtype", "float32", "-q", "any-name")
    ranks = conclave.serve(model, *flags, ranks=3).ranks()
    report = check(model, *flags, "--data-parallel-size", 3)
    assert report["devices"][-1]["kv_cache_tokens"] == ranks[0]["kv_cache_tokens"]
    assert report["rank"]["kv_bytes_per_token"] == ranks[0]["kv_bytes_per_token"]
    fullest = max(sum(map(len, rank["experts"])) for rank in ranks)
    assert report["rank"]["expert_bytes"] == fullest * 3 * 90 * 37 * 2


def test_takes_the_command_line_of_a_server(check, small):
    flags = "--host 127.0.0.1 --port 1 --grpc-port 2 --control-port 3 --served_model_name a b"
    flags += " --api-key k --device cuda --threads 2 --enforce-eager --enable-expert-parallel"
    assert check(small, *flags.split())["rank"] == check(small)["rank"]


def test_the_text_has_every_part(conclave, small):
    edit_config(small, dtype="bfloat16")
    (small / "spare.safetensors").write_text("")
    (small / "generation_config.json").write_text('{"eos_token_id": 999999}')
    result = conclave.run("check", small, "--data-parallel-size", 2, "--gpu", "h200")
    assert (result.returncode, result.stderr) == (0, "")
    text = " ".join(result.stdout.split())
    for words in (
        "family Qwen3-MoE, 2 layers",
        "experts float16 48 matrices 144 MiB",
        "says bfloat16",
        "spare.safetensors is not used",
        "999999",
        "Each of 2 ranks",
        "up to 72 MiB of experts",
        "10,485,760 40,960 256 of 40,960; 256 of 4,096 1 lost rank yes",
    ):
        assert words in text
    assert text.endswith("can be loaded")


def test_a_thousand_like_faults_are_one_line(check, conclave, large, tmp_path):
    for file in large.glob("*.safetensors"):
        (tmp_path / file.name).symlink_to(file)
    for file in large.glob("*.json"):
        shutil.copy(file, tmp_path)
    edit_config(tmp_path, moe_intermediate_size=512)
    (fault,) = check(tmp_path)["faults"]
    assert "expected shape [512, 2048], found [768, 2048]" in fault
    assert f"{48 * 128 * 3 - 1} more like it" in fault
    assert len(conclave.run("check", tmp_path).stderr.splitlines()) == 2


def test_lists_each_kind_of_fault_and_keeps_the_warnings(check, small):
    (small / "model-00002-of-00003.safetensors").unlink()
    os.truncate(small / "model-00003-of-00003.safetensors", 100_000)
    (small / "spare.safetensors").write_text("")
    report = check(small)
    missing, short = report["faults"]
    assert missing.startswith("model-00002-of-00003.safetensors: expected a file with 33 tensors")
    assert "cut short" in short
    assert "spare.safetensors" in report["warnings"][0]
    assert (report["architecture"], report["devices"]) == (None, [])


def test_says_where_to_get_a_missing_tokenizer(check, small):
    (small / "tokenizer.json").unlink()
    (fault,) = check(small)["faults"]
    assert "tokenizer.json, found no such file. Copy it from the base model" in fault


def test_reads_kimis_vocabulary(check, small):
    (small / "tokenizer.json").unlink()
    write_tiktoken(small)
    assert check(small)["loadable"]
    (small / "tiktoken.model").write_text("{}")
    (fault,) = check(small)["faults"]
    assert "tiktoken.model: line 1: expected" in fault


def test_a_name_that_is_not_text_still_gives_json(check, tmp_path):
    report = check(tmp_path / os.fsdecode(b"a\xff\n"))
    assert report["model"].endswith("a\ufffd\n")
    assert "a\\xff\\x0a" in report["faults"][0]


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
    ],
)
def test_never_waits_for_a_pipe(check, small, name):
    (small / name).unlink(missing_ok=True)
    os.mkfifo(small / name)
    report = check(small)
    assert f"{name} is not a regular file" in "".join(report["faults"] + report["notices"])


def test_refuses_endless_and_huge_settings(check, small):
    os.truncate(small / "config.json", 2**40)
    assert "is larger than" in check(small)["faults"][0]
    (small / "config.json").unlink()
    (small / "config.json").symlink_to("/dev/zero")
    assert "not a regular file" in check(small)["faults"][0]


def test_the_user_may_pipe_a_template_in(conclave, small):
    result = conclave.run("check", small, "--chat-template", "/dev/stdin", input="{% if %}")
    assert "chat template, line 1" in result.stderr


@pytest.mark.full
def test_stops_reading_headers_that_never_end(check, small):
    with (small / "bomb").open("wb") as file:
        file.write((10**8).to_bytes(8, "little"))
        file.truncate(2 * 10**8)
    weight_map = {str(number): f"{number}.safetensors" for number in range(1000)}
    for name in weight_map.values():
        (small / name).symlink_to("bomb")
    (small / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    damaged, too_much = check(small)["faults"]
    assert "and 10 more like it" in damaged
    assert "at most 1.00 GiB of safetensors headers" in too_much
