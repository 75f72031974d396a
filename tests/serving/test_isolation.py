"""One client learns nothing of another's requests, and cannot end them."""

import json
import random

import grpc
import psutil
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from tests.serving.grpc_client import GENERATE, GrpcClient
from tests.serving.harness import (
    COMPLETIONS,
    PATIENCE_SECONDS,
    completion,
    random_tokens,
    wait_until,
)

KEYS = ("--api-key", "one", "two", "one2")


def bearing(key):
    return [("authorization", f"Bearer {key}")]


def ask(server, key, prompt, **fields):
    """The output's tokens, and how many of the prompt's came from the cache."""
    status, text = server.request(COMPLETIONS, completion(prompt, **fields), dict(bearing(key)))
    assert status == 200, text
    reply = json.loads(text)
    return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


@pytest.fixture(scope="module")
def server(new_launcher, model):
    with new_launcher() as launcher:
        drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
        yield launcher.serve(model, *KEYS, "--speculative-config", drafts, ranks=2)


def test_a_prefix_is_found_only_with_its_own_key_and_salt(server):
    prompt = random_tokens(70)
    salts = [{}, {"cache_salt": "2"}, {"cache_salt": "b"}, {"extra_key": "b"}]
    scopes = [(key, salt) for key in KEYS[1:] for salt in salts] * 2
    random.Random(0).shuffle(scopes)
    outputs = []
    for index, (key, salt) in enumerate(scopes):
        tokens, cached = ask(server, key, prompt, temperature=1, seed=1, **salt)
        assert cached == (64 if (key, salt) in scopes[:index] else 0)
        outputs.append(tokens)
    assert outputs == outputs[:1] * len(scopes)


def test_grpc_has_the_same_scopes(server):
    prompt = random_tokens(40, seed=1)
    ask(server, "one", prompt, cache_salt="a")

    def cached(key, salt):
        request = {"tokens": {"ids": prompt}, "sampling": {"max_tokens": 1}, "cache_salt": salt}
        (reply,) = GrpcClient(server).call(GENERATE, request, metadata=bearing(key))
        return reply.usage.cached_tokens

    assert [cached("two", "a"), cached("one", ""), cached("one", "a")] == [0, 0, 32]


@pytest.mark.parametrize("salt", ["", "s" * 1025, 7], ids=["empty", "long", "number"])
def test_a_bad_salt_is_refused(server, salt):
    status, text = server.request(
        COMPLETIONS, completion("a", cache_salt=salt), dict(bearing("one"))
    )
    assert (status, json.loads(text)["error"]["param"]) == (400, "cache_salt")


def test_only_the_first_key_reads_the_counts_by_expert(server):
    keys = ("none", "two", "one")
    statuses = [server.request("/metrics/experts", None, dict(bearing(key)))[0] for key in keys]
    assert statuses == [401, 403, 200]


def test_only_its_own_key_aborts_a_call(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        engine = VllmEngineStub(channel)
        request = pb.GenerateRequest(
            request_id="mine", text="a", stream=True, sampling_params={"ignore_eos": True}
        )
        replies = engine.Generate(request, metadata=bearing("one"), timeout=PATIENCE_SECONDS)
        next(replies)
        for key, still_open in [("two", 1), ("one", 0)]:
            engine.Abort(pb.AbortRequest(request_ids=["mine"]), metadata=bearing(key))
            assert server.json("/load") == {"server_load": still_open}
        assert list(replies)[-1].complete.finish_reason == "abort"


def test_a_stream_keeps_its_scope_when_its_rank_dies(conclave, model):
    server = conclave.serve(model, ranks=2)
    prompt = random_tokens(40, seed=2)
    events = server.stream(prompt, max_tokens=100_000, cache_salt="a")
    next(events)
    (busy,) = wait_until(lambda: [rank for rank in server.ranks() if rank["running_requests"]])
    psutil.Process(busy["pid"]).kill()
    wait_until(lambda: server.ranks()[1 - busy["rank"]]["running_requests"])
    before = server.metric("generation_tokens_total")
    wait_until(lambda: server.metric("generation_tokens_total") > before)
    events.close()
    server.wait_until_idle()
    assert [ask(server, "", prompt, **salt)[1] for salt in ({"cache_salt": "a"}, {})] == [32, 0]
