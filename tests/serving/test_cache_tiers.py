"""Pages that come back from host memory or from disk give the answer of a cold run."""

import os
import random
import shutil
import signal
import stat

import psutil
import pytest

from tests.serving.harness import random_tokens, wait_until

DEVICE = ("--kv-cache-tokens", 1024)
HOST = ("--kv-offloading-size", 0.05)
LENGTH = 600
PROMPTS = [random_tokens(LENGTH, seed) for seed in range(6)]


def answers(server, prompts=PROMPTS, **fields):
    """What was generated, to the last bit, and how many tokens of each prompt were cached."""
    choices = [server.complete(prompt, max_tokens=4, logprobs=0, **fields) for prompt in prompts]
    cached = [choice["usage"]["prompt_tokens_details"]["cached_tokens"] for choice in choices]
    return [choice["logprobs"] for choice in choices], cached


def on_disk(folder):
    return (*DEVICE, *HOST, "--kv-offloading-dir", folder, "--kv-offloading-dir-size", 0.03)


def stop(server):
    server.program.process.send_signal(signal.SIGTERM)
    assert server.program.exit_status() == 0


@pytest.fixture
def filled(conclave, model, tmp_path):
    """A folder that a server has left its pages in, and that server's answers."""
    server = conclave.serve(model, *on_disk(tmp_path / "pages"))
    expected, _ = answers(server)
    stop(server)
    return tmp_path / "pages", expected


@pytest.mark.parametrize(
    "case", ["deepseek-v4.1", "gpt-oss", "qwen3.5-moe", "glm5", "glm5.3-flash", "gemma4-moe"]
)
def test_every_kind_of_cache_returns_from_the_host(conclave, tiny_model, case):
    prompts = [random_tokens(330, seed) for seed in range(8)]
    flags = ("--kv-cache-tokens", 384, "--max-num-seqs", 1, "--kv-cache-dtype", "fp8")
    server = conclave.serve(tiny_model(case), *flags, *HOST)
    expected, cached = answers(server, prompts)
    assert not any(cached)
    found, cached = answers(server, prompts)
    assert found == expected
    assert min(cached) >= 256
    assert server.metric("external_prefix_cache_hits_total") >= 4 * 256


def test_the_flags_of_sglang_turn_the_host_tier_on(conclave, model):
    server = conclave.serve(model, *DEVICE, "--enable-hierarchical-cache", "--hicache-ratio", 8)
    answers(server)
    assert min(answers(server)[1]) >= LENGTH - 16


def test_a_salt_keeps_pages_apart(conclave, model):
    server = conclave.serve(model, *DEVICE, *HOST)
    answers(server, cache_salt="a")
    assert not any(answers(server, cache_salt="b")[1])
    assert all(answers(server, cache_salt="a")[1])


def test_pages_outlive_their_rank(conclave, model):
    server = conclave.serve(model, *DEVICE, *HOST, ranks=2)
    expected, _ = answers(server)
    for rank in range(2):
        psutil.Process(server.ranks()[rank]["pid"]).kill()
        found, cached = answers(server)
        assert found == expected
        assert min(cached) >= LENGTH - 16
        wait_until(lambda: all(each["state"] == "ready" for each in server.ranks()))


def test_pages_outlive_the_server_and_are_its_owners_alone(conclave, model, filled):
    folder, expected = filled
    (file,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    assert file.stat().st_size <= 0.03 * (1 << 30)
    found, cached = answers(conclave.serve(model, *on_disk(folder), ranks=2))
    assert found == expected
    assert min(cached) >= LENGTH - 16


@pytest.mark.parametrize("damage", ["bits", "cut", "start"])
def test_a_damaged_page_is_a_miss(conclave, model, filled, damage):
    folder, expected = filled
    (file,) = folder.iterdir()
    data = bytearray(file.read_bytes())
    written = len(data.rstrip(b"\0"))
    if damage == "bits":
        for place in random.Random(1).sample(range(4096, written), written // 50_000):
            data[place] ^= 1
    elif damage == "cut":
        del data[written // 2 :]
    else:
        data[:64] = bytes(64)
    file.write_bytes(data)
    found, cached = answers(conclave.serve(model, *on_disk(folder)))
    assert found == expected
    assert min(cached) < LENGTH - 16


@pytest.mark.parametrize("change", ["weights", "cache type"])
def test_a_foreign_page_is_a_miss(conclave, model, filled, tmp_path, change):
    flags = ("--kv-cache-dtype", "fp8") if change == "cache type" else ()
    if change == "weights":
        model = shutil.copytree(model, tmp_path / "edited")
        os.utime(next(model.glob("*.safetensors")))
    assert not any(answers(conclave.serve(model, *on_disk(filled[0]), *flags))[1])


def test_a_folder_that_cannot_be_made_is_named(conclave, model, tmp_path):
    (tmp_path / "file").touch()
    program = conclave.start_serving(model, *on_disk(tmp_path / "file" / "pages"))
    assert program.exit_status() != 0
    assert "--kv-offloading-dir" in program.log()


def test_pages_of_one_block_do_not_displace_each_other(conclave, tiny_model):
    """A long convolution has several pages for each block."""
    kernel = ("--hf-overrides", '{"ple_conv_kernel_size": 7}', "--load-format", "dummy")
    sizes = ("--block-size", 64, "--kv-cache-tokens", 384, "--max-num-seqs", 1)
    server = conclave.serve(tiny_model("qwen3.8-flash-next"), *kernel, *sizes, *HOST)
    prompts = [random_tokens(330, seed) for seed in range(4)]
    expected, _ = answers(server, prompts)
    assert answers(server, prompts) == (expected, 4 * [320])
