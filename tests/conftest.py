import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.serving.harness")

ROOT = Path(__file__).resolve().parent.parent


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # For scripts/lib/skips.py. CTest starts pytest too, so each run needs a file of its own.
    if (folder := os.environ.get("CONCLAVE_TEST_REPORTS")) and not config.option.xmlpath:
        config.option.xmlpath = f"{folder}/pytest_{os.getpid()}.xml"
    # A GoogleTest program that a test starts is that test's to judge.
    os.environ.pop("GTEST_OUTPUT", None)


@pytest.fixture(scope="session")
def build_folder():
    return Path(os.environ.get("CONCLAVE_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def real_files():
    """A folder of published configs and templates, with one subfolder for each model."""
    folder = os.environ.get("CONCLAVE_REAL_FILES")
    if not folder:
        pytest.skip("CONCLAVE_REAL_FILES is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def reference_models():
    """A folder of small checkpoints, each with another runtime's answers in its expected.json."""
    folder = os.environ.get("CONCLAVE_REFERENCE_MODELS")
    if not folder:
        pytest.skip("CONCLAVE_REFERENCE_MODELS is not set")
    return Path(folder)
