"""Rate limits, logins, and mirrors that have no API."""

import configparser
import email.utils
import json
import time

import pytest

from tests.checkpoint.hub_client import FIRST, NEEDED, SECOND, files_of, finish
from tests.checkpoint.mock_hub import NAME

USED_UP = '"resolvers";r=0;t={}'


@pytest.mark.parametrize(
    ("place", "status", "headers", "seconds"),
    [
        ("/tree/", 429, {"RateLimit": USED_UP.format(1), "Retry-After": "9000"}, 2),
        (FIRST, 429, {"RateLimit": '"api";r=7;t=9000', "Retry-After": "1"}, 2),
        ("config.json", 429, {}, 1),
    ],
)
def test_a_rate_limit_is_waited_out(hub, client, place, status, headers, seconds):
    hub.limits[place] = [(status, headers)]
    warning, located = finish(client.start(), 0).splitlines()
    assert f"Waiting {seconds} s for the rate limit of {hub.url}" in warning
    assert files_of(json.loads(located)) == NEEDED


@pytest.mark.parametrize("status", [429, 503])
def test_a_wait_can_be_cancelled(hub, client, status):
    hub.limits["/api/"] = [(status, {"Retry-After": "300"})]
    said = client.error(cancel_at=0)
    assert "Waiting 301 s" in said
    assert "cancelled" in said
    assert len(hub.requests) == 1


def test_a_wait_of_hours_is_refused(hub, client):
    tomorrow = email.utils.formatdate(time.time() + 86400, usegmt=True)
    hub.limits[FIRST] = [(429, {"Retry-After": tomorrow})]
    assert "rate limit that lasts over 11 minutes. Try again in 86" in client.error()


def test_a_whole_copy_is_used_rather_than_waited_for(hub, client):
    client.locate()
    hub.limits["/api/"] = [(429, {"RateLimit": USED_UP.format(300)})]
    assert "Using the cached commit" in finish(client.start(), 0)


def tokens_sent(hub):
    asked = (request for request in hub.requests if request[:2] == ("hub", "GET"))
    return {request.headers["Authorization"] for request in asked}


@pytest.mark.parametrize(("given", "sent"), [("", None), ("given", "Bearer given")])
def test_only_a_given_token_is_not_implicit(hub, client, given, sent):
    client.locate(HF_HUB_DISABLE_IMPLICIT_TOKEN="1", HF_TOKEN="set", CONCLAVE_HF_TOKEN=given)
    assert tokens_sent(hub) == {sent}


def log_in(client, seconds_left):
    home = client.cache.parent
    home.mkdir(parents=True)
    store = configparser.ConfigParser(interpolation=None)
    store["other"] = {"hf_token": "untouched"}
    expiry = str(int(time.time()) + seconds_left)
    store["me"] = {"hf_token": "old", "refresh_token": "a+b=%", "expires_at": expiry}
    with (home / "stored_tokens").open("w") as file:
        store.write(file)
    (home / "stored_tokens").chmod(0o600)
    (home / "token").write_text("old")
    return home


def test_an_expired_login_is_renewed_once_and_saved(hub, client):
    home = log_in(client, -10)
    hub.grants["a+b=%"] = {"access_token": "new", "refresh_token": "next", "expires_in": 10**6}
    for process in [client.start() for _ in range(3)]:
        assert "warning" not in finish(process, 0)
    assert tokens_sent(hub) == {"Bearer new"}

    store = configparser.ConfigParser(interpolation=None)
    store.read(home / "stored_tokens")
    assert (home / "token").read_text() == store["me"]["hf_token"] == "new"
    assert store["me"]["refresh_token"] == "next"
    assert int(store["me"]["expires_at"]) > time.time() + 900_000
    assert dict(store["other"]) == {"hf_token": "untouched"}
    assert (home / "stored_tokens").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("seconds_left", "sent", "warns"),
    [(-10, None, True), (3600, "Bearer old", True), (10**6, "Bearer old", False)],
)
def test_a_login_that_is_not_renewed(hub, client, seconds_left, sent, warns):
    home = log_in(client, seconds_left)
    before = (home / "stored_tokens").read_text()
    assert ("Run `hf auth login`" in finish(client.start(), 0)) == warns
    assert tokens_sent(hub) == {sent}
    assert (home / "stored_tokens").read_text() == before


@pytest.mark.parametrize("status", [404, 403, 405, 200])
def test_a_mirror_needs_no_api(hub, client, status):
    hub.refusals["/api/"] = status, ""
    hub.storage_methods = {"GET"}
    located = client.locate()
    assert (located["commit"], files_of(located)) == (hub.commit, NEEDED)
    hub.requests.clear()
    assert "warning" not in finish(client.start(NAME, hub.commit), 0)
    assert hub.requests == []


def test_a_file_that_a_mirror_lacks_is_not_taken_not_to_exist(hub, client):
    hub.refusals = dict.fromkeys(["/api/", "generation_config.json"], (404, ""))
    assert "generation_config.json" not in files_of(client.locate())
    hub.refusals.clear()
    assert files_of(client.locate(NAME, hub.commit)) == NEEDED


def test_a_mirror_explains_what_it_lacks(hub, client):
    hub.refusals["/api/"] = 404, ""
    assert "neither a folder here nor a repository" in client.error("owner/mistyped")
    assert 'no branch, tag or commit named "v9"' in client.error(NAME, "v9")
    del hub.files[SECOND]
    assert f"expected {SECOND}" in client.error()
    hub.commit = "2" * 40
    hub.files["tekken.json"] = hub.files.pop("tokenizer.json")
    assert "tekken.json, a format that is not supported yet" in client.error()
