import contextlib
import functools
import json
import shutil

import pytest

from tests import tiny_models
from tests.serving.harness import Launcher
from tests.serving.thinking_model import serve_thinker


@pytest.fixture(scope="package", autouse=True)
def _plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        for name in ("CONCLAVE_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY", "CONCLAVE_HOST"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a case in tiny_models, which is built when it is first asked for."""
    return functools.cache(lambda name: tiny_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def model(tiny_model, tmp_path_factory):
    """An MoE whose context is so long that a request can outlast any test."""
    folder = shutil.copytree(tiny_model("qwen3-moe"), tmp_path_factory.mktemp("long") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 1 << 17}))
    return folder


@pytest.fixture(scope="session")
def tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="session")
def new_launcher(build_folder, tmp_path_factory):
    binary = build_folder / "conclave"
    return lambda: contextlib.closing(Launcher(binary, tmp_path_factory.mktemp("logs")))


@pytest.fixture
def conclave(new_launcher):
    with new_launcher() as launcher:
        yield launcher


@pytest.fixture
def check(conclave):
    """Runs `conclave check`, and gives its report."""
    fields = ["model", "commit", "loadable", "faults", "warnings", "notices"]
    fields += ["architecture", "formats", "rank", "devices", "from_config_alone"]

    def run(*arguments):
        result = conclave.run("check", *arguments, "--json")
        report = json.loads(result.stdout)
        assert list(report) == fields
        assert report["loadable"] == (report["faults"] == [])
        assert result.returncode == (0 if report["loadable"] else 1)
        return report

    return run


@pytest.fixture(scope="module")
def server(new_launcher, model):
    """The model in float32 on two ranks, under the names `tiny` and `alias`."""
    with new_launcher() as launcher:
        flags = ("--served-model-name", "tiny", "alias", "--dtype", "float32")
        yield launcher.serve(model, *flags, ranks=2)


@pytest.fixture(scope="session")
def thinking_tokenizer(model):
    """With a special token that ends reasoning, so that a bias can make the model write it."""
    from transformers import AutoTokenizer

    extended = AutoTokenizer.from_pretrained(model)
    extended.add_tokens(["</think>"], special_tokens=True)
    return extended


@pytest.fixture(scope="session")
def thinking_model(model, thinking_tokenizer, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("reasoning") / "model")
    thinking_tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def thinker(new_launcher, thinking_model):
    with new_launcher() as launcher:
        yield serve_thinker(launcher, thinking_model)
