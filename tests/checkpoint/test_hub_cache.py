"""Caches that are partial, or that several processes fill without working locks."""

import json
import signal

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from tests.checkpoint.hub_client import (
    FIRST,
    FIRST_HASH,
    NEEDED,
    SHARD_BYTES,
    TOOL_TEMPLATE,
    files_of,
    finish,
)
from tests.checkpoint.mock_hub import NAME
from tests.serving.harness import wait_until

LEFT_OUT = ("generation_config.json", "chat_template.jinja", TOOL_TEMPLATE)
ENCODER = "encoding/encoding_dsv4.py"


def python_fetch(hub, client, name):
    options = {"cache_dir": client.cache, "endpoint": hub.url, "token": False}
    huggingface_hub.hf_hub_download(NAME, name, **options)


@pytest.fixture
def partial_copy(hub, client):
    for name in NEEDED.keys() - set(LEFT_OUT):
        python_fetch(hub, client, name)


def test_a_pinned_commit_is_completed_once(hub, client, partial_copy):
    assert files_of(client.locate(NAME, hub.commit)) == NEEDED
    assert hub.downloads(FIRST) == [None]
    hub.requests.clear()
    assert "warning" not in finish(client.start(NAME, hub.commit), 0)
    assert hub.requests == []


@pytest.mark.parametrize("revision", ["main", "1" * 40])
def test_a_doubtful_copy_does_not_stand_in_for_the_hub(hub, client, partial_copy, revision):
    hub.refusals["/"] = 403, ""
    said = client.error(NAME, revision)
    assert all(words in said for words in (*LEFT_OUT, "HTTP 403", "set HF_HUB_OFFLINE=1"))


def test_offline_mode_names_only_what_is_unknown(hub, client, partial_copy):
    with pytest.raises(EntryNotFoundError):
        python_fetch(hub, client, "chat_template.json")
    warning, _ = finish(client.start(HF_HUB_OFFLINE="1"), 0).splitlines()
    assert all(name in warning for name in LEFT_OUT)
    assert "chat_template.json" not in warning
    assert "quant_config.json" not in warning


def test_files_that_would_not_be_read_are_not_in_doubt(hub, client):
    config = {"added_tokens_decoder": {}, "chat_template": "x"}
    hub.files["tokenizer_config.json"] = json.dumps(config).encode()
    for name in NEEDED.keys() - {"added_tokens.json", *LEFT_OUT} | {"tokenizer_config.json"}:
        python_fetch(hub, client, name)
    hub.refusals["/"] = 403, ""
    said = client.error()
    assert "generation_config.json" in said
    for name in ("model.safetensors", "added_tokens", "special_tokens_map", "chat_template.json"):
        assert name not in said


@pytest.mark.parametrize("has_api", [True, False])
def test_the_chat_encoder_is_downloaded(hub, client, has_api):
    hub.files[ENCODER] = b"text"
    hub.refusals = {} if has_api else {"/api/": (404, "")}
    assert files_of(client.locate())[ENCODER] == b"text"


def test_a_copy_without_the_chat_encoder_is_whole_but_gets_it(hub, client):
    hub.files[ENCODER] = b"text"
    client.locate()
    next(client.cache.rglob("encoding_dsv4.py")).unlink()
    hub.refusals["/"] = 403, ""
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert files_of(client.locate(NAME, hub.commit, **variables)) == NEEDED
    hub.refusals.clear()
    assert ENCODER in files_of(client.locate(NAME, hub.commit))


def test_our_own_copy_is_known_to_have_lost_a_file(hub, client):
    client.locate()
    (client.blobs / FIRST_HASH).write_bytes(b"short")
    assert f"has 5 bytes, not {SHARD_BYTES}" in client.error(HF_HUB_OFFLINE="1")
    next(client.cache.rglob("generation_config.json")).unlink()
    assert "lacks generation_config.json" in client.error(HF_HUB_OFFLINE="1")
    assert files_of(client.locate(NAME, hub.commit)) == NEEDED


@pytest.fixture
def halfway(hub, client):
    """A download that has half of a file, and whose lock excludes nobody."""
    hub.mishaps[FIRST] = ["hang"]
    with client.start(HF_HUB_DOWNLOAD_TIMEOUT="100") as process:
        try:
            parts = f"{FIRST_HASH}.*.incomplete"
            wait_until(
                lambda: [f.stat().st_size for f in client.blobs.glob(parts)] == [SHARD_BYTES // 2]
            )
            next(client.cache.rglob(f"{FIRST_HASH}.lock")).unlink()
            yield process
        finally:
            process.kill()


def test_without_locks_a_second_process_waits_for_the_first(hub, client, halfway):
    assert "cancelled" in client.error(cancel_at=SHARD_BYTES // 2)
    with client.start() as second:
        hub.closing.set()
        for process in (halfway, second):
            assert files_of(json.loads(finish(process, 0))) == NEEDED
    assert hub.downloads(FIRST) == [None, f"bytes={SHARD_BYTES // 2}-"]


def test_a_frozen_download_is_taken_over_and_survives_that(hub, client, halfway):
    halfway.send_signal(signal.SIGSTOP)
    assert files_of(client.locate()) == NEEDED
    published = (client.blobs / FIRST_HASH).stat()
    halfway.send_signal(signal.SIGCONT)
    assert files_of(json.loads(finish(halfway, 0))) == NEEDED
    assert hub.downloads(FIRST) == [None, f"bytes={SHARD_BYTES // 2}-"]
    now = (client.blobs / FIRST_HASH).stat()
    assert (now.st_ino, now.st_mtime_ns) == (published.st_ino, published.st_mtime_ns)
    assert list(client.cache.rglob("*.incomplete")) == []
