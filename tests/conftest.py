import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.serving.harness")

ROOT = Path(__file__).resolve().parent.parent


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
