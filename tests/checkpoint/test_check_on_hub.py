"""The preflight on a repository of a mock hub, from which it takes no tensor's data."""

import json
import subprocess

import pytest

from tests import tiny_models
from tests.checkpoint.mock_hub import NAME, MockHub


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.build("qwen3-moe", tmp_path_factory.mktemp("model"))


@pytest.fixture
def hub(folder):
    hub = MockHub({file.name: file.read_bytes() for file in sorted(folder.iterdir())})
    yield hub
    hub.close()


@pytest.fixture
def shards(hub):
    return [name for name in hub.files if name.endswith(".safetensors")]


@pytest.fixture
def run(hub, tmp_path):
    def run(*command, **variables):
        scratch = tmp_path / "scratch"
        scratch.mkdir(exist_ok=True)
        environment = {"HF_HOME": tmp_path, "HF_ENDPOINT": hub.url, "TMPDIR": scratch} | variables
        result = subprocess.run(command, env=environment, capture_output=True, timeout=50)
        assert list(scratch.iterdir()) == []
        return json.loads(result.stdout)

    return run


@pytest.fixture
def check(run, build_folder):
    binary = build_folder / "conclave"
    return lambda model=NAME, **variables: run(binary, "check", model, "--json", **variables)


def header_bytes(contents):
    return 8 + int.from_bytes(contents[:8], "little")


def test_reads_only_the_headers_and_reports_as_for_a_folder(hub, shards, check, folder):
    assert check(HF_TOKEN="secret") == {**check(folder), "model": NAME, "commit": hub.commit}
    for name in shards:
        assert hub.bytes_sent[name] == header_bytes(hub.files[name])
    sent = {(request.server, request.headers["Authorization"]) for request in hub.requests}
    assert sent == {("hub", "Bearer secret"), ("storage", None)}


def changed_config(files, **settings):
    return {"config.json": json.dumps(json.loads(files["config.json"]) | settings).encode()}


@pytest.mark.parametrize("has_api", [True, False])
@pytest.mark.parametrize(
    ("additions", "is_loadable"),
    [
        (lambda files: {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}, False),
        (lambda files: {"adapter_config.json": b"{}"}, True),
        (lambda files: {"model.safetensors": b"x"}, False),
        (
            lambda files: {
                "model.safetensors": b"x",
                "own.safetensors.index.json": files["model.safetensors.index.json"],
                **changed_config(files, transformers_weights="own.safetensors.index.json"),
            },
            True,
        ),
        (lambda files: changed_config(files, architectures=["MixtralForCausalLM"]), True),
    ],
    ids=["adapter", "adapter's config", "two models", "one of them named", "two families"],
)
def test_judges_a_repository_as_it_would_the_folder(
    hub, check, tmp_path_factory, additions, is_loadable, has_api
):
    hub.files |= additions(hub.files)
    hub.refusals = {} if has_api else {"/api/": (404, "")}
    folder = tmp_path_factory.mktemp("copy")
    for name, contents in hub.files.items():
        (folder / name).write_bytes(contents)
    remote, local = check(), check(folder)
    assert remote["loadable"] == is_loadable
    for ours, theirs in zip(remote["faults"], local["faults"], strict=True):
        assert ours.startswith(f"{theirs}. Do that in a copy: run `hf download {NAME} --local-dir")


def test_reports_spare_weights_as_for_a_folder(hub, check, run, probe, tmp_path_factory):
    hub.files["consolidated.safetensors"] = b"x"
    folder = tmp_path_factory.mktemp("copy")
    for name, contents in hub.files.items():
        (folder / name).write_bytes(contents)
    (warning,) = check(folder)["warnings"]
    assert check()["warnings"] == [warning]
    run(probe, "locate", NAME, "", str(2**62))
    assert check()["warnings"] == check(HF_HUB_OFFLINE="1")["warnings"] == [warning]


def test_a_later_download_is_whole_and_then_serves_check(hub, shards, check, run, probe, tmp_path):
    first = check()
    assert list(tmp_path.rglob("*.safetensors")) == list(tmp_path.rglob("*.incomplete")) == []
    assert "HF_HUB_OFFLINE" in check(HF_HUB_OFFLINE="1")["faults"][0]

    run(probe, "locate", NAME, "")
    assert {file.name: file.read_bytes() for file in tmp_path.rglob("*.safetensors")} == {
        name: hub.files[name] for name in shards
    }
    hub.bytes_sent.clear()
    assert check() == check(HF_HUB_OFFLINE="1") == first
    assert not hub.bytes_sent

    next(tmp_path.rglob(shards[1])).resolve().unlink()
    assert check() == first
    assert list(hub.bytes_sent) == [shards[1]]


def test_hangs_up_on_a_server_that_ignores_ranges(hub, shards, check):
    # It sends half of the file, and would keep waiting a client that wanted more.
    hub.mishaps = {name: ["ignore range and hang"] * 2 for name in shards}
    assert check(HF_HUB_DOWNLOAD_TIMEOUT="100")["loadable"]
    assert len(hub.downloads(shards[0])) == 2


@pytest.mark.parametrize("mishap", ["busy", "drop", "wrong range"])
def test_recovers_from_a_mishap(hub, shards, check, mishap):
    hub.mishaps[shards[0]] = [mishap, None, mishap]
    assert check()["loadable"]
    assert len(hub.downloads(shards[0])) == 4


def test_asks_for_several_headers_at_once(hub, shards, check):
    hub.meet_in_storage(len(shards))
    assert check()["loadable"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: whole[:-1], "cut short"),
        (lambda whole: b"", "only 0 bytes"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (lambda whole: b"\xff" * 8 + whole, "expected a safetensors file"),
    ],
    ids=["short", "empty", "pointer", "huge header"],
)
def test_diagnoses_a_damaged_shard(hub, shards, check, damage, words):
    hub.files[shards[1]] = damage(hub.files[shards[1]])
    (fault,) = check()["faults"]
    assert fault.startswith(shards[1])
    assert words in fault


def test_explains_what_keeps_it_from_the_headers(hub, shards, check):
    assert "Set TMPDIR" in check(TMPDIR="/dev/null")["faults"][0]
    hub.refusals[shards[1]] = 401, "GatedRepo"
    assert "is gated" in check()["faults"][0]
    del hub.files[shards[1]]
    assert f"expected {shards[1]}" in check()["faults"][0]


@pytest.fixture
def failed_start(hub, build_folder, tmp_path):
    """Gives the error of a `serve` that, with a sound model, stops only after downloading it."""

    def start(scratch=tmp_path):
        flags = ["--device", "cpu", "--max-model-len", "10000000"]
        command = [build_folder / "conclave", "serve", NAME, *flags]
        environment = {"HF_HOME": tmp_path, "HF_ENDPOINT": hub.url, "TMPDIR": scratch}
        result = subprocess.run(command, env=environment, capture_output=True, timeout=50)
        assert result.returncode == 1
        return result.stderr.decode()

    return start


def test_serve_downloads_no_weights_of_a_broken_model(hub, shards, failed_start):
    config = json.loads(hub.files["config.json"])
    hub.files["config.json"] = json.dumps(config | {"moe_intermediate_size": 1}).encode()
    assert "cannot be loaded" in failed_start()
    for name in shards:
        assert hub.bytes_sent[name] == header_bytes(hub.files[name])


@pytest.mark.parametrize("can_copy_headers", [True, False])
def test_serve_downloads_a_sound_model(hub, shards, failed_start, tmp_path, can_copy_headers):
    assert "--max-model-len is" in failed_start(tmp_path if can_copy_headers else "/dev/null")
    assert {file.name: file.read_bytes() for file in tmp_path.rglob("*.safetensors")} == {
        name: hub.files[name] for name in shards
    }


def test_serve_downloads_a_model_whose_headers_it_cannot_get(hub, shards, failed_start):
    hub.mishaps[shards[0]] = ["busy"] * 4
    said = failed_start()
    assert "without checking their headers" in said
    assert "--max-model-len is" in said


def test_serve_names_the_weights_that_it_leaves(hub, failed_start):
    hub.files["consolidated.safetensors"] = b"x"
    assert failed_start().count("consolidated.safetensors is not used") == 1


def test_headers_wait_for_a_rate_limit(hub, shards, check):
    hub.limits = {name: [(429, {"RateLimit": '"resolvers";r=0;t=1'})] for name in shards}
    assert check()["loadable"]


def test_vllms_flags_give_the_token_and_the_cache(hub, run, build_folder, tmp_path):
    flags = ("--hf-token", "given", "--download-dir", tmp_path / "downloads", "--json")
    variables = {"HF_TOKEN": "other", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    assert run(build_folder / "conclave", "check", NAME, *flags, **variables)["loadable"]
    assert hub.requests[0].headers["Authorization"] == "Bearer given"
    assert [path.name for path in tmp_path.glob("*/models--*")] == ["models--owner--model"]
    assert (tmp_path / "downloads/models--owner--model").is_dir()
