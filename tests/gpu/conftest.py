import contextlib
import functools

import pytest

from tests import tiny_models
from tests.serving.harness import Launcher


@pytest.fixture(scope="session")
def emulated(build_folder):
    """The program, linked with the host harness."""
    binary = build_folder / "tests/gpu/conclave_emulated"
    if not binary.parent.exists():
        pytest.skip("this build has no CUDA")
    return binary


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return functools.cache(lambda name: tiny_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def new_launcher(emulated, tmp_path_factory):
    return lambda: contextlib.closing(Launcher(emulated, tmp_path_factory.mktemp("logs")))


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the verdicts on emulated libraries out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def conclave(new_launcher):
    with new_launcher() as launcher:
        yield launcher
