"""CONCLAVE_CUDA, patches and presets, in projects that have nothing to compile."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CUTLASS_VERSION = "cutlass/include/cutlass/version.h"
FLASHINFER_HEADER = "cutlass/include/flashinfer/attention/hopper/prefill_sm90.cuh"
OLD_SWITCH = 'option(CONCLAVE_CUDA "Build the CUDA back end if the toolkit is installed" ON)'


class Project:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        shutil.copytree(ROOT / "cmake", folder / "cmake")
        shutil.copy(ROOT / "CMakePresets.json", folder)
        with (folder / "scripts/lib/install.sh").open("a") as file:
            file.write("install_for_build() { :; }\ninstall_for_tests() { :; }\n")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def define(self, *lines):
        start = ["cmake_minimum_required(VERSION 3.25)", "project(sample LANGUAGES NONE)"]
        self.write("CMakeLists.txt", "\n".join([*start, *lines, "add_custom_target(conclave)\n"]))

    def run(self, *command, **variables):
        """Gives the exit status, and the output without the line breaks that CMake adds."""
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), **variables}
        result = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    def configure(self, *settings):
        return self.run("cmake", "-B", "build", "-G", "Ninja", *settings)

    def settings(self, build="build"):
        cache = (self.folder / build / "CMakeCache.txt").read_text()
        return dict(re.findall(r"^(\w+):\w+=(.*)", cache, re.M))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "a project")


def write_nvcc(project, version):
    release = version.rpartition(".")[0]
    script = f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{version}'\n"
    project.write("toolkit/bin/nvcc", script).chmod(0o755)


def find_cuda(project):
    project.define(
        # Keeps this machine's own toolkit out of sight.
        "set(CMAKE_FIND_ROOT_PATH ${PROJECT_SOURCE_DIR})",
        *(
            f"set(CMAKE_FIND_ROOT_PATH_MODE_{kind} ONLY)"
            for kind in ("INCLUDE", "LIBRARY", "PROGRAM")
        ),
        "set(CMAKE_FIND_LIBRARY_PREFIXES lib)",
        "set(CMAKE_FIND_LIBRARY_SUFFIXES .so)",
        "set(CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/toolkit ${PROJECT_SOURCE_DIR}/cutlass)",
        "include(cmake/Cuda.cmake)",
        'message(STATUS "has CUDA: ${CONCLAVE_HAS_CUDA}")',
    )


@pytest.fixture
def cuda(project):
    """A project beside all that a CUDA build looks for."""
    write_nvcc(project, "12.9.86")
    for name in ("include/cuda_runtime.h", "include/nccl.h", "include/cublasLt.h"):
        project.write(f"toolkit/{name}", "")
    project.write("toolkit/lib/libcudart.so", "")
    project.write("cutlass/include/cute/tensor.hpp", "")
    project.write(FLASHINFER_HEADER, "")
    project.write(CUTLASS_VERSION, "#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 2\n")
    find_cuda(project)
    return project


@pytest.mark.parametrize(("value", "built"), [(None, "ON"), ("ON", "ON"), ("OFF", "OFF")])
def test_a_whole_toolkit_is_used_unless_cuda_is_off(cuda, value, built):
    status, output = cuda.configure(*([f"-DCONCLAVE_CUDA={value}"] if value else []))
    assert status == 0, output
    assert f"has CUDA: {built}" in output
    assert cuda.settings()["CONCLAVE_CUDA"] == (value or "AUTO")


@pytest.mark.parametrize(
    ("absent", "name", "built_by_auto"),
    [
        ("toolkit/bin/nvcc", "nvcc 12.9 or later", "OFF"),
        ("toolkit/lib/libcudart.so", "cuda_runtime.h and libcudart", "OFF"),
        ("toolkit/include/nccl.h", "nccl.h", "OFF"),
        ("toolkit/include/cublasLt.h", "cublasLt.h", "OFF"),
        (CUTLASS_VERSION, "CUTLASS 4.2", "ON"),
        (FLASHINFER_HEADER, "FlashInfer 0.7", "ON"),
    ],
)
def test_what_is_missing_stops_on_but_not_auto(cuda, absent, name, built_by_auto):
    (cuda.folder / absent).unlink()
    status, output = cuda.configure("-DCONCLAVE_CUDA=ON")
    assert status != 0
    assert f"missing: {name} (" in output
    status, output = cuda.configure("-DCONCLAVE_CUDA=AUTO")
    assert status == 0, output
    assert name in output
    assert f"has CUDA: {built_by_auto}" in output


def test_an_old_toolkit_is_named_with_its_version(cuda):
    write_nvcc(cuda, "12.4.131")
    status, output = cuda.configure("-DCONCLAVE_CUDA=ON")
    assert status != 0
    assert "toolkit/bin/nvcc is 12.4.131" in output


def test_only_hopper_needs_cutlass(cuda):
    (cuda.folder / CUTLASS_VERSION).unlink()
    status, output = cuda.configure("-DCONCLAVE_CUDA=ON", "-DCONCLAVE_CUDA_ARCHITECTURES=80")
    assert status == 0, output


@pytest.mark.parametrize("value", ["yes", "0", "auto", "", "ON;OFF"])
def test_any_other_value_is_refused_by_name(cuda, value):
    status, output = cuda.configure(f"-DCONCLAVE_CUDA={value}")
    assert status != 0
    assert f"CONCLAVE_CUDA is '{value}', and must be AUTO, ON or OFF" in output


@pytest.mark.parametrize(
    ("before", "given", "after"),
    [("ON", None, "AUTO"), ("OFF", None, "OFF"), ("0", None, "OFF"), ("ON", "ON", "ON")],
)
def test_a_folder_from_when_on_meant_if_found_keeps_its_meaning(cuda, before, given, after):
    cuda.define(OLD_SWITCH)
    cuda.configure(f"-DCONCLAVE_CUDA={before}")
    find_cuda(cuda)
    status, output = cuda.configure(*([f"-DCONCLAVE_CUDA={given}"] if given else []))
    assert status == 0, output
    assert cuda.settings()["CONCLAVE_CUDA"] == after


def test_the_scripts_pass_the_variable_on_even_to_such_a_folder(cuda):
    cuda.define(OLD_SWITCH)
    assert cuda.run("scripts/build")[0] == 0
    find_cuda(cuda)
    (cuda.folder / "toolkit/include/nccl.h").unlink()
    status, output = cuda.run("scripts/build", CONCLAVE_CUDA="ON")
    assert status != 0
    assert "missing: nccl.h" in output
    assert cuda.run("scripts/build", CONCLAVE_CUDA="AUTO")[0] == 0


def patch_of(name):
    return f"A reason.\n\n--- a/{name}\n+++ b/{name}\n@@ -1,2 +1,3 @@\n one\n+added\n two\n"


@pytest.fixture
def patching(project):
    for name in ("first.cc", "second.cc"):
        project.write(f"sources/cpp/{name}", "one\ntwo\n")
    project.write("changes.patch", patch_of("cpp/first.cc"))
    project.define(
        "include(cmake/Patch.cmake)",
        "conclave_patch(${PROJECT_SOURCE_DIR}/changes.patch ${PROJECT_SOURCE_DIR}/sources",
        "  ${PROJECT_BINARY_DIR}/patched)",
    )
    status, output = project.configure()
    assert status == 0, output
    return project


def test_a_patch_changes_a_copy_once(patching):
    copy = patching.folder / "build/patched/cpp/first.cc"
    written = copy.stat().st_mtime_ns
    assert patching.configure()[0] == 0
    assert (copy.read_text(), copy.stat().st_mtime_ns) == ("one\nadded\ntwo\n", written)
    assert (patching.folder / "sources/cpp/first.cc").read_text() == "one\ntwo\n"


def test_the_next_build_follows_a_changed_patch(patching):
    patch = patching.write("changes.patch", patch_of("cpp/second.cc"))
    # The clock of a file system may be too coarse to put it after the configuration.
    earlier = patch.stat().st_mtime - 10
    os.utime(patching.folder / "build/build.ninja", (earlier, earlier))
    assert patching.run("cmake", "--build", "build")[0] == 0
    assert os.listdir(patching.folder / "build/patched/cpp") == ["second.cc"]


@pytest.mark.parametrize("text", ["one\nthree\n", "one\nadded\ntwo\n"])
def test_a_patch_that_does_not_apply_stops_the_configuration(patching, text):
    patching.write("sources/cpp/first.cc", text)
    status, output = patching.configure()
    assert status != 0
    assert "changes.patch does not apply" in output
    assert "cpp/first.cc" in output


@pytest.mark.parametrize(
    ("preset", "script", "build"),
    [
        ("release", ["scripts/test"], "build"),
        ("address", ["scripts/sanitize", "address"], "build-address"),
        ("thread", ["scripts/sanitize", "thread"], "build-thread"),
    ],
)
def test_a_preset_agrees_with_the_script_whose_folder_it_shares(project, preset, script, build):
    def choices():
        settings = project.settings(build)
        # The scripts choose it by the compiler, and a preset leaves it as it is.
        settings.pop("CONCLAVE_WERROR", None)
        return settings

    project.define('option(CONCLAVE_TESTS "" ON)')
    # It configures, and then stops for want of tests.
    project.run(*script)
    of_the_script = choices()
    shutil.rmtree(project.folder / build)
    assert project.run("cmake", "--preset", preset)[0] == 0
    assert choices() == of_the_script
    assert project.run("cmake", "--build", "--preset", preset)[0] == 0
