import pytest

pytest.register_assert_rewrite("tests.checkpoint.hub_client")

from tests.checkpoint.hub_client import NEEDED, UNNEEDED, Client  # noqa: E402
from tests.checkpoint.mock_hub import MockHub  # noqa: E402


@pytest.fixture(scope="session")
def probe(build_folder):
    return build_folder / "tests" / "checkpoint" / "checkpoint_probe"


@pytest.fixture
def hub():
    hub = MockHub(UNNEEDED | NEEDED)
    yield hub
    hub.close()


@pytest.fixture
def client(probe, tmp_path, hub):
    return Client(probe, tmp_path, hub)
