import contextlib
import shutil

import pytest

pytest.register_assert_rewrite("tests.deployment.control_plane", "tests.deployment.local_node")

from tests import tiny_models  # noqa: E402
from tests.deployment.control_plane import PROGRAMS, ControlPlane, Namespace  # noqa: E402
from tests.deployment.custom_resources import define_custom_resources  # noqa: E402


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory):
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"not on PATH: {', '.join(missing)}")
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(stack, tmp_path_factory.mktemp("kubernetes"))
        define_custom_resources(plane)
        plane.start_controllers()
        yield plane


@pytest.fixture
def namespace(control_plane):
    return Namespace(control_plane)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny_models.build("granite-moe", tmp_path_factory.mktemp("granite"))
