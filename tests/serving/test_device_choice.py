"""`--device auto` in the real program, with or without CUDA, against a stand-in driver."""

import subprocess
from pathlib import Path

import pytest

from tests.serving.harness import ANY_PORTS, Server
from tests.stand_in_driver import install_driver

NO_DEVICE = 100
STUB_LIBRARY = 34


@pytest.fixture
def cuda_release(build_folder):
    """The major release of the build's toolkit, or None."""
    stand_in = next(build_folder.glob("tests/cuda_host/lib/libcublasLt.so.*"), None)
    return stand_in and int(stand_in.suffix[1:])


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_driver_that_is_too_old_is_refused_with_the_remedy(
    conclave, model, tmp_path, monkeypatch, cuda_release, command
):
    install_driver(tmp_path, monkeypatch, version=11080 if cuda_release == 12 else 12080)
    arguments = (model, *ANY_PORTS) if command == "serve" else ("--coordinator", "127.0.0.1:1")
    result = conclave.run(command, *arguments)
    assert result.returncode == 1
    reason = {
        None: "this build has no CUDA support; install",
        12: "supports CUDA 11.8, but this build needs CUDA 12; update the driver to 535 or later.",
        13: "supports CUDA 12.8, but this build needs CUDA 13; update the driver to 580 or later, "
        "or build Conclave with the CUDA 12.9 toolkit",
    }
    assert reason[cuda_release] in result.stderr
    assert "--device cpu" in result.stderr


@pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="this machine has a GPU")
@pytest.mark.parametrize(
    ("start_result", "reason"),
    [
        (NO_DEVICE, "the NVIDIA driver shows no GPU"),
        (STUB_LIBRARY, "no NVIDIA driver is installed"),
    ],
)
def test_a_driver_with_no_card_leaves_the_cpu(
    conclave, model, tmp_path, monkeypatch, start_result, reason
):
    install_driver(tmp_path, monkeypatch, version=12080, start_result=start_result)
    server = Server(conclave.start("serve", model, *ANY_PORTS))
    assert server.ranks()[0]["device"] == "cpu"
    assert reason in conclave.run("serve", model, "--device", "cuda").stderr


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a driver")
@pytest.mark.parametrize(
    "lay_out",
    [
        "mount -t tmpfs none /dev && touch /dev/nvidia3",
        "mount -t tmpfs none /sys && card=/sys/bus/pci/devices/0 && mkdir -p $card"
        " && echo 0x10de >$card/vendor && echo 0x030200 >$card/class",
    ],
    ids=["a device file", "no kernel module"],
)
def test_a_card_that_the_driver_does_not_show_is_an_error(
    conclave, model, tmp_path, monkeypatch, lay_out
):
    # Root in a container may lack the right too.
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("mount namespaces are not permitted")
    install_driver(tmp_path, monkeypatch, version=12080, start_result=NO_DEVICE)
    apart = ("unshare", "--mount", "sh", "-c", f'{lay_out} && exec "$@"', "sh")
    program = conclave.start("serve", model, *ANY_PORTS, prefix=apart)
    assert program.exit_status() == 1
    assert "this machine's GPU cannot be used" in program.log()
