"""Downloads from a mock hub on loopback, and the cache that is shared with huggingface_hub."""

import json
import os
import shutil
import ssl
import subprocess

import huggingface_hub
import pytest
from huggingface_hub.utils import WeakFileLock

from tests.checkpoint.hub_client import (
    FIRST,
    FIRST_HASH,
    INDEX,
    NEEDED,
    SECOND,
    SHARD_BYTES,
    Client,
    files_of,
    finish,
)
from tests.checkpoint.mock_hub import NAME, MockHub, blob_hash


def python_download(hub, client, **options):
    return huggingface_hub.snapshot_download(
        NAME, cache_dir=client.cache, endpoint=hub.url, token=False, **options
    )


def test_downloads_only_what_is_needed(hub, client):
    located = client.locate()
    assert located["commit"] == hub.commit
    assert files_of(located) == NEEDED
    done = [report[1] for report in located["progress"]]
    assert done == sorted(done)
    assert located["progress"][-1][1:] == [sum(map(len, NEEDED.values()))] * 2


@pytest.mark.parametrize("lists_files", [True, False])
def test_downloads_kimis_vocabulary_if_there_is_no_other(hub, client, lists_files):
    if not lists_files:
        hub.refusals["/api/"] = 404, ""
    hub.files["tiktoken.model"] = b"IQ== 0"
    assert files_of(client.locate()) == NEEDED
    hub.commit = "2" * 40
    del hub.files["tokenizer.json"]
    expected = {
        name: data for name, data in hub.files.items() if name in {*NEEDED, "tiktoken.model"}
    }
    assert files_of(client.locate()) == expected
    assert files_of(client.locate(HF_HUB_OFFLINE="1")) == expected


def test_huggingface_hub_reuses_our_download(hub, client):
    folder = client.locate()["folder"]
    assert python_download(hub, client, local_files_only=True) == folder
    scan = huggingface_hub.scan_cache_dir(client.cache)
    assert scan.warnings == []
    assert [set(repository.refs) for repository in scan.repos] == [{"main"}]
    hub.commit = "2" * 40
    python_download(hub, client)
    assert hub.downloads(FIRST) == hub.downloads("config.json") == [None]


def test_reuses_the_download_of_huggingface_hub(hub, client):
    folder = python_download(hub, client)
    assert client.locate(HF_HUB_OFFLINE="1")["folder"] == folder
    hub.commit = "2" * 40
    assert files_of(client.locate()) == NEEDED
    assert hub.downloads(FIRST) == hub.downloads("config.json") == [None]


def test_completes_a_partial_snapshot_of_huggingface_hub(hub, client):
    python_download(hub, client, allow_patterns=sorted(NEEDED.keys() - {"chat_template.jinja"}))
    assert "lacks chat_template.jinja" in client.error(HF_HUB_OFFLINE="1")
    assert files_of(client.locate(NAME, hub.commit)) == NEEDED


def test_a_cached_commit_and_offline_mode_need_no_network(hub, client):
    assert "Unset HF_HUB_OFFLINE" in client.error(HF_HUB_OFFLINE="1")
    assert hub.requests == []
    folder = client.locate()["folder"]
    hub.requests.clear()
    assert client.locate(NAME, hub.commit)["folder"] == folder
    assert client.locate(HF_HUB_OFFLINE="True")["folder"] == folder
    assert hub.requests == []


def test_falls_back_only_to_a_complete_snapshot(hub, client):
    folder = client.locate()["folder"]
    hub.refusals["/"] = 503, ""
    assert client.locate()["folder"] == folder
    (client.blobs / FIRST_HASH).unlink()
    assert "HTTP 503" in client.error()


def test_falls_back_when_nothing_listens(hub, client):
    folder = client.locate()["folder"]
    hub.close()
    assert client.locate()["folder"] == folder
    assert "Check the network" in client.error("owner/other")


def test_an_interrupted_update_keeps_the_old_snapshot(hub, client):
    old = client.locate()["commit"]
    hub.commit, hub.files[SECOND] = "2" * 40, bytes(SHARD_BYTES)
    hub.mishaps[SECOND] = ["hang"]
    assert "cancelled" in client.error(cancel_at=SHARD_BYTES * 5 // 4)
    assert client.locate(HF_HUB_OFFLINE="1")["commit"] == old
    assert files_of(client.locate())[SECOND] == bytes(SHARD_BYTES)
    assert hub.downloads(SECOND) == [None, None, f"bytes={SHARD_BYTES // 2}-"]
    assert client.locate(HF_HUB_OFFLINE="1")["commit"] == hub.commit


@pytest.mark.parametrize(
    ("mishaps", "ranges"),
    [
        (["drop", "drop"], [None, "bytes=200000-", "bytes=300000-"]),
        (["drop", "ignore range"], [None, "bytes=200000-"]),
        (["drop", "wrong range"], [None, "bytes=200000-", "bytes=200000-"]),
        (["busy"], [None, None]),
        (["silent"], [None, None]),
        (["corrupt"], [None, None]),
    ],
)
def test_recovers_from_a_mishap(hub, client, mishaps, ranges):
    hub.mishaps[FIRST] = list(mishaps)
    assert files_of(client.locate(HF_HUB_DOWNLOAD_TIMEOUT="1")) == NEEDED
    assert hub.downloads(FIRST) == ranges


@pytest.mark.parametrize(
    ("partial", "ranges"),
    [
        (NEEDED[FIRST][:1000], ["bytes=1000-"]),
        (NEEDED[FIRST], []),
        (bytes(1000), ["bytes=1000-", None]),
        (NEEDED[FIRST] + b"more", [None]),
    ],
    ids=["good", "whole", "damaged", "overlong"],
)
def test_resumes_an_incomplete_blob(hub, client, partial, ranges):
    client.leave_partial(partial)
    assert files_of(client.locate()) == NEEDED
    assert hub.downloads(FIRST) == ranges


@pytest.mark.parametrize("name", [FIRST, "config.json"])
@pytest.mark.parametrize(("mishap", "words"), [("corrupt", "the hash"), ("overlong", "found more")])
def test_wrong_contents_never_enter_the_cache(hub, client, name, mishap, words):
    hub.mishaps[name] = [mishap] * 9
    assert words in client.error()
    assert not (client.blobs / blob_hash(name, NEEDED[name])).exists()


def test_replaces_a_truncated_blob(client):
    client.locate()
    (client.blobs / FIRST_HASH).write_bytes(b"short")
    assert files_of(client.locate()) == NEEDED


def test_processes_share_one_download(hub, client):
    hub.mishaps[FIRST] = ["busy"]
    for process in [client.start() for _ in range(4)]:
        assert files_of(json.loads(finish(process, 0))) == NEEDED
    assert hub.downloads(FIRST) == [None, None]
    assert hub.downloads(SECOND) == [None]


def test_respects_the_lock_of_huggingface_hub(hub, client):
    client.leave_partial(NEEDED[FIRST][:5000])
    locks = client.cache / ".locks" / "models--owner--model"
    locks.mkdir(parents=True)
    with WeakFileLock(locks / f"{FIRST_HASH}.lock"):
        assert "cancelled" in client.error(cancel_at=5000)
    assert hub.downloads(FIRST) == []


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_only_to_the_hub(hub, client, source):
    client.cache.mkdir(parents=True)
    (client.cache.parent / "token").write_text("from-file\r\n")
    client.locate(**({"HF_TOKEN": "from-variable"} if source == "variable" else {}))
    sent = {(request.server, request.headers["Authorization"]) for request in hub.requests}
    assert sent == {("hub", f"Bearer from-{source}"), ("storage", None)}


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/y"}, "y/hub"),
        ({"HF_HOME": "y", "HF_HUB_CACHE": "z"}, "z"),
    ],
)
def test_cache_variables(hub, client, variables, cache):
    expected = client.home / cache / "models--owner--model" / "snapshots" / hub.commit
    assert client.locate(**variables)["folder"] == str(expected)


def test_ca_bundle_variables(probe, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "-x509 -nodes -newkey ed25519 -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = MockHub(NEEDED, tls)
    try:
        client = Client(probe, tmp_path, hub)
        assert "certificate" in client.error()
        for name in ("CURL_CA_BUNDLE", "SSL_CERT_FILE"):
            assert files_of(client.locate(HF_HOME=name, **{name: str(certificate)})) == NEEDED
    finally:
        hub.close()


def test_names_that_need_escaping(hub, client):
    odd = "sub folder/a#b?.safetensors"
    hub.branch = "refs/pr/1"
    hub.files |= {INDEX: json.dumps({"weight_map": {"a": odd}}).encode(), odd: b"weights"}
    assert files_of(client.locate(NAME, hub.branch))[odd] == b"weights"
    assert client.locate(NAME, hub.branch, HF_HUB_OFFLINE="1")["commit"] == hub.commit


def test_names_from_the_server_stay_inside_the_cache(hub, client):
    hub.commit = "../escaped"
    assert "expected a commit" in client.error()

    hub.commit = "1" * 40
    hub.edit_entry = lambda entry: {**entry, "oid": "../" + "escaped".ljust(37, "_")}
    assert "no hash" in client.error()

    hub.edit_entry = lambda entry: entry
    outside = "../escaped.safetensors"
    hub.files |= {INDEX: json.dumps({"weight_map": {"a": outside}}).encode(), outside: b"x"}
    assert "inside the model's folder" in client.error()
    assert list(client.home.rglob("escaped*")) == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"config.json": b'{"architectures": ["MadeUp"]}'}, "MadeUp"),
        ({"tokenizer.json": None}, "expected tokenizer.json"),
        ({"tokenizer.json": None, "tokenizer.model": b"x"}, "not supported yet"),
        ({"config.json": None, "adapter_config.json": b"{}"}, "only an adapter"),
        ({SECOND: None}, f"expected {SECOND}"),
        (dict.fromkeys([INDEX, FIRST, SECOND, "consolidated.safetensors"]), "pytorch_model.bin"),
    ],
)
def test_refuses_an_unusable_repository_before_its_weights(hub, client, changes, words):
    hub.files = {name: data for name, data in (hub.files | changes).items() if data is not None}
    assert words in client.error()
    assert hub.downloads(FIRST) == []


def test_refuses_a_model_that_cannot_fit(hub, client):
    hub.edit_entry = lambda entry: {**entry, "size": 2**44} if "lfs" in entry else entry
    assert "GB free" in client.error()


def test_leaves_the_reserve_of_the_disk_free(hub, client):
    free = shutil.disk_usage(client.home)
    size = free.free - free.total // 100
    hub.edit_entry = lambda entry: {**entry, "size": max(size // 2, 1)} if "lfs" in entry else entry
    assert "beyond the 15%" in client.error(CONCLAVE_DISK_RESERVE_PERCENT="15")


def test_asks_for_a_huge_file_in_ranges(hub, client):
    size, done = 60 * 10**9, 60 * 10**9 - 2**30 - 7
    hub.edit_entry = lambda entry: {**entry, "size": size} if entry["path"] == FIRST else entry
    client.leave_partial(b"")
    os.truncate(client.blobs / f"{FIRST_HASH}.incomplete", done)
    hub.refusals[FIRST] = 400, ""
    assert f"hf download {NAME}" in client.error()
    assert hub.requests[-1].headers["Range"] == f"bytes={done}-{done + 2**30 - 1}"


def test_brings_every_named_template(hub, client):
    hub.files["additional_chat_templates/rag.jinja"] = b"{{ documents }}"
    assert files_of(client.locate())["additional_chat_templates/rag.jinja"] == b"{{ documents }}"


def test_explains_refusals(hub, client):
    assert "neither a folder here nor a repository" in client.error("owner/mistyped")
    assert 'no branch, tag or commit named "v9"' in client.error(NAME, "v9")
    hub.refusals["/resolve/"] = 401, "GatedRepo"
    assert f"gated. Accept its terms at {hub.url}/{NAME}, and set HF_TOKEN" in client.error()
    hub.refusals["/api/"] = 401, ""
    said = client.error(HF_TOKEN="expired-token")
    assert "refused the token" in said
    assert "expired-token" not in said


def test_local_mistakes_need_no_network(hub, client):
    (client.home / "weights").write_text("")
    assert "Name the folder" in client.error("weights")
    for model in ("", "./mistyped", "/no/such/folder", "a/b/c", "../a", "word", "a/b\n"):
        assert "which is neither" in client.error(model)
    assert "expected a branch" in client.error(NAME, "../../x")
    assert "HF_TOKEN" in client.error(HF_TOKEN="a\r\nHeader: b")
    assert "HF_ENDPOINT" in client.error(HF_ENDPOINT="mirror")
    assert "HF_HUB_DOWNLOAD_TIMEOUT" in client.error(HF_HUB_DOWNLOAD_TIMEOUT="soon")
    assert hub.requests == []


def test_a_folder_wins_over_a_repository(client):
    (client.home / NAME).mkdir(parents=True)
    assert client.locate() == {"folder": str(client.home / NAME), "commit": "", "progress": []}
