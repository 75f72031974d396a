"""What a worker does with the card, the NCCL and the memory that it finds."""

import pytest

from tests.gpu.harness import SMALL, config_only, serve, start
from tests.serving.harness import Server, random_tokens
from tests.stand_in_driver import install_driver


def test_the_cache_takes_what_the_utilization_leaves(conclave, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_MEMORY_MIB", "256")
    model = config_only(tiny_model("qwen3-moe"), tmp_path / "m", max_position_embeddings=1 << 20)
    flags = ("--load-format", "dummy", "--max-num-batched-tokens", 64, "--max-num-seqs", 4)
    server = Server(start(conclave, model, *flags, "--gpu-memory-utilization", 0.5, ranks=2))
    for rank in server.ranks():
        # Each has half of half of the card, less a quarter for the runtime and 3 MiB for NCCL.
        assert 42 << 20 < rank["kv_cache_tokens"] * rank["kv_bytes_per_token"] < 45 << 20


def test_a_model_that_cannot_fit_is_refused_with_a_rank_count(conclave, tiny_model, tmp_path):
    # 2 layers of 64 experts, of 3 * 1024 * 2048 weights, take 1.5 GiB. A rank has 691 MiB.
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 2048, "num_local_experts": 64}
    model = config_only(tiny_model("qwen3-moe"), tmp_path / "m", **sizes)
    program = start(conclave, model, "--load-format", "dummy", *SMALL)
    assert program.exit_status() == 1
    assert "the weights take 1.50 GiB" in program.log()
    assert "an EP group of 3 ranks" in program.log()


def test_float32_is_refused(conclave, tiny_model):
    program = start(conclave, tiny_model("qwen3-moe"), "--dtype", "float32")
    assert program.exit_status() == 1
    assert "use --device cpu" in program.log()


def test_a_model_that_fits_only_with_smaller_steps_starts_with_them(conclave, tiny_model, tmp_path):
    # A row of the dense MLP takes 256 KiB, so the default 4,096 would take 1 GiB.
    model = config_only(tiny_model("llama"), tmp_path / "m", intermediate_size=131072)
    server = Server(start(conclave, model, "--load-format", "dummy"), patience=300)
    assert "--max-num-batched-tokens is lowered to 2048" in server.program.log()
    assert server.json("/cluster")["max_model_len"] == 2048


def test_with_every_gpu_hidden_auto_is_the_cpu_and_cuda_an_error(conclave, tiny_model, monkeypatch):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_DEVICES", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Server(start(conclave, tiny_model("qwen3-moe"))).ranks()[0]["device"] == "cpu"
    program = start(conclave, tiny_model("qwen3-moe"), "--device", "cuda")
    assert program.exit_status() == 1
    assert "--device cuda: CUDA_VISIBLE_DEVICES hides every GPU" in program.log()


@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [
        ("CONCLAVE_CUDA_HOST_START_ERROR", 802, "start nvidia-fabricmanager"),
        ("CONCLAVE_CUDA_HOST_START_ERROR", 803, "reboot after an update"),
        ("CONCLAVE_CUDA_HOST_START_ERROR", 999, "nvidia_uvm"),
        ("CONCLAVE_CUDA_HOST_CAPABILITY", 75, "sm_80 (Ampere) or later is needed; choose other"),
    ],
)
def test_auto_refuses_a_card_that_cannot_be_used(
    conclave, tiny_model, tmp_path, monkeypatch, variable, value, remedy
):
    install_driver(tmp_path, monkeypatch, version=13000, start_result=802)
    monkeypatch.setenv(variable, str(value))
    program = start(conclave, tiny_model("qwen3-moe"))
    assert program.exit_status() == 1
    assert remedy in program.log()
    assert "--device cpu" in program.log()


def test_an_nccl_that_is_slow_to_abort_is_refused(conclave, tiny_model, monkeypatch):
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_NCCL_VERSION", "22501")
    program = start(conclave, tiny_model("qwen3-moe"), *SMALL, ranks=2)
    assert program.exit_status() == 1
    assert "needs NCCL 2.26 or later" in program.log()


@pytest.mark.parametrize("chosen_by", ["the address", "a variable", "a file"])
def test_nccl_uses_the_interface_of_the_advertised_address_unless_told_otherwise(
    conclave, tiny_model, tmp_path, monkeypatch, chosen_by
):
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib0\n" if chosen_by == "a file" else "")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    if chosen_by == "a variable":
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    monkeypatch.setenv(
        "CONCLAVE_CUDA_HOST_INTERFACE", "lo" if chosen_by == "the address" else "ib0"
    )
    server = serve(conclave, tiny_model("qwen3-moe"), ranks=2)
    assert len(server.complete(random_tokens(3), max_tokens=2)["token_ids"]) == 2
