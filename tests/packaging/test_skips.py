"""What scripts/test makes of skips, in a small checkout that has the real test runners."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
NO_GPU = "the NVIDIA driver's libcuda.so.1 cannot be loaded"
PROGRAM = """
#include <gtest/gtest.h>
TEST(Sample, Passes) {}
TEST(Sample, Skips) { if (const char* reason = getenv("GTEST_REASON")) GTEST_SKIP() << reason; }
"""
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(sample LANGUAGES CXX)
find_package(GTest CONFIG REQUIRED)
add_executable(kernels_cuda_test sample.cc)
target_link_libraries(kernels_cuda_test GTest::gtest_main)
add_custom_command(TARGET kernels_cuda_test POST_BUILD COMMAND cp kernels_cuda_test other_test)
enable_testing()
add_test(NAME program COMMAND sh -c "./\\${PROGRAM:-kernels_cuda_test}")
add_test(NAME command COMMAND sh -c "exit \\${COMMAND_STATUS:-0}")
set_tests_properties(command PROPERTIES SKIP_RETURN_CODE 77)
add_test(NAME inner COMMAND sh -c "[ -z \\"$INNER\\" ] || python -m pytest tests/inner.py"
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
"""
TESTS = """
import os, pytest
def test_sample():
    if reason := os.environ.get("{}"):
        pytest.skip(reason)
    assert "FAIL" not in os.environ
"""
MODULE = """
import os, pytest
if reason := os.environ.get("MODULE_REASON"):
    pytest.skip(reason, allow_module_level=True)
"""


@pytest.fixture(scope="module")
def run_tests(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    with (checkout / "scripts/lib/install.sh").open("a") as file:
        file.write("install_for_tests() { :; }\n")
    (checkout / "tests").mkdir()
    for name in ("conftest.py", "expected_skips.toml"):
        shutil.copy(ROOT / "tests" / name, checkout / "tests")
    for name, text in {
        "CMakeLists.txt": PROJECT,
        "sample.cc": PROGRAM,
        "tests/test_sample.py": TESTS.format("PYTEST_REASON"),
        "tests/test_module.py": MODULE,
        "tests/inner.py": TESTS.format("INNER"),
    }.items():
        (checkout / name).write_text(text)

    def run(**variables):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {"PATH": path, "HOME": str(checkout), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = subprocess.run(
            [checkout / "scripts/test", "tests"],
            env=environment | variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        return result.returncode, result.stdout

    return run


def test_every_runners_unexpected_skips_are_listed_and_fail_only_ci(run_tests):
    skips = {
        "GTEST_REASON": "no tape drive",
        "COMMAND_STATUS": "77",
        "INNER": "no card reader",
        "PYTEST_REASON": "no modem",
        "MODULE_REASON": "no plotter",
    }
    status, output = run_tests(**skips)
    assert status == 0
    for listed in (
        "no tape drive\n  kernels_cuda_test: Sample.Skips\n",
        "SKIP_RETURN_CODE=77\n  ctest: command\n",
        "no card reader\n  pytest: tests.inner.test_sample\n",
        "no modem\n  pytest: tests.test_sample.test_sample\n",
        "no plotter\n  pytest: tests.test_module\n",
    ):
        assert f"Skipped unexpectedly: {listed}" in output
    assert run_tests(**skips, CONCLAVE_STRICT_SKIPS="1")[0] == 1


def test_expected_skips_pass(run_tests):
    unset = "CONCLAVE_REAL_FILES is not set"
    status, output = run_tests(
        GTEST_REASON=NO_GPU, PYTEST_REASON=unset, MODULE_REASON=unset, CONCLAVE_STRICT_SKIPS="1"
    )
    assert (status, "2 skipped" in output) == (0, True)


def test_a_skip_may_be_expected_of_only_one_program(run_tests):
    status, output = run_tests(GTEST_REASON=NO_GPU, PROGRAM="other_test", CONCLAVE_STRICT_SKIPS="1")
    assert (status, "other_test: Sample.Skips" in output) == (1, True)


def test_a_failure_still_fails(run_tests):
    assert run_tests(FAIL="1")[0] == 1
