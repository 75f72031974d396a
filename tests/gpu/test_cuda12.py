"""The CUDA 12.9 toolkit, whose builds run on drivers before 580."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.stand_in_driver import install_driver

pytestmark = pytest.mark.full

ROOT = Path(__file__).resolve().parents[2]
# Beside build/, so that the two share their entries in ccache.
BUILD = ROOT / "build-cuda12"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "conclave")
# The compiler, the headers and the static runtime, without the gigabytes that they depend on.
PACKAGES = (
    "cuda-nvcc-tools cuda-nvcc-impl cuda-nvcc-dev_linux-64 cuda-nvvm-tools cuda-nvvm-impl "
    "cuda-crt-tools cuda-crt-dev_linux-64 cuda-cudart_linux-64 cuda-cudart-dev_linux-64 "
    "cuda-cudart-static_linux-64 cuda-cccl_linux-64 cuda-nvtx-dev libcublas-dev"
)


@pytest.fixture(scope="module")
def toolkit(emulated, build_folder):
    prefix = CACHE / "cuda-12.9"
    if not (prefix / "include/nccl.h").exists():
        if not shutil.which("micromamba"):
            pytest.skip("it takes the toolkit from conda-forge, with micromamba")
        shutil.rmtree(prefix, ignore_errors=True)
        command = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--prefix", prefix]
        command += ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*command, *(f"{name}=12.9" for name in PACKAGES.split())], check=True)
        # As NVIDIA's own installer lays it out.
        (prefix / "include").symlink_to("targets/x86_64-linux/include")
        (prefix / "lib64").symlink_to("targets/x86_64-linux/lib")
        (prefix / "targets/x86_64-linux/nvvm").symlink_to("../../nvvm")
        # NCCL's header is the same for every toolkit.
        settings = (build_folder / "CMakeCache.txt").read_text()
        nccl = re.search(r"^NCCL_INCLUDE_DIR:PATH=(.*)", settings, re.M)[1]
        shutil.copy(Path(nccl, "nccl.h"), prefix / "include")
    return prefix


@pytest.fixture(scope="module")
def program(toolkit):
    variables = {"CUDAToolkit_ROOT": str(toolkit), "CONCLAVE_BUILD": str(BUILD)}
    variables["CONCLAVE_CUDA_ARCHITECTURES"] = "all"
    subprocess.run([ROOT / "scripts/build"], env=os.environ | variables, check=True)
    return BUILD / "conclave"


def test_it_compiles_every_kernel_with_no_header_of_another_toolkit(program, toolkit):
    kernels = {source.name for source in (ROOT / "kernels/cuda").rglob("*.cu")}
    assert {built.stem for built in (BUILD / "kernels/cuda").glob("*.cu.o")} == kernels
    headers = subprocess.check_output(["ninja", "-C", BUILD, "-t", "deps"], text=True).split()
    runtimes = {
        (BUILD / path).resolve() for path in headers if path.endswith("/cuda_runtime_api.h")
    }
    assert runtimes == {(toolkit / "include/cuda_runtime_api.h").resolve()}


def test_no_kernel_spills(program):
    logs = ";".join(map(str, (BUILD / "kernels/cuda").glob("*.cu.o.log")))
    script = ROOT / "tests/cuda_host/tests/check_spills.cmake"
    command = ["cmake", f"-DLOGS={logs}", "-DARCHITECTURES=80;90a;100;120", "-P", script]
    assert subprocess.run(command, check=False).returncode == 0


def test_it_asks_for_a_driver_of_cuda_12(program, tmp_path, monkeypatch):
    install_driver(tmp_path, monkeypatch, version=11080)
    result = subprocess.run(
        [program, "serve", tmp_path], capture_output=True, text=True, timeout=60
    )
    assert "this build needs CUDA 12; update the driver to 535 or later" in result.stderr
