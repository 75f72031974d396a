"""Who goes first changes no token. tests/worker/fairness_test.cc counts the steps."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import prediction_blocks
from tests.serving.harness import COMPLETIONS, completion, random_tokens, wait_until


def test_a_better_priority_takes_the_only_slot_and_the_stream_then_goes_on(conclave, model):
    server = conclave.serve(model, "--max-num-seqs", 1, "--scheduling-policy", "priority")
    endless = server.stream(random_tokens(8, 1), max_tokens=100_000, priority=1)
    first = next(endless)["choices"][0]["token_ids"]
    expected = server.complete(random_tokens(8, 1), max_tokens=2000)["token_ids"]
    assert server.metric("num_preemptions_total") == 1
    while len(first) < len(expected):
        first += next(endless)["choices"][0]["token_ids"]
    assert first == expected


def test_oldest_first_refuses_a_priority_by_name(conclave, model):
    server = conclave.serve(model, "--scheduling-policy", "fcfs")
    assert server.complete("a", max_tokens=1, priority=0)["token_ids"]
    status, text = server.request(COMPLETIONS, completion("a", priority=-1))
    assert (status, json.loads(text)["error"]["param"]) == (400, "priority")


def test_a_chat_is_answered_while_one_call_holds_every_slot(conclave, model):
    server = conclave.serve(model, "--max-num-seqs", 4, ranks=2)
    call = server.stream([random_tokens(8, 1)] * 2, n=16, max_tokens=100_000)
    next(call)
    wait_until(lambda: server.metric("num_requests_running") == 8)
    assert len(server.complete("a", max_tokens=20)["token_ids"]) == 20


def test_a_prompt_that_waits_for_its_turn_is_not_blamed_for_deaths(conclave, model):
    flags = ("--scheduling-policy", "fcfs", "--max-num-batched-tokens", 16)
    server = conclave.serve(model, *flags, "--kv-cache-tokens", 1 << 18)
    body = completion(random_tokens(100_000), max_tokens=1)
    with server.send(COMPLETIONS, body):
        wait_until(lambda: server.metric("num_requests_running") == 1)
        with server.send(COMPLETIONS, completion("a", max_tokens=1)):
            for death in range(4):
                goal = server.metric("iteration_tokens_total_sum") + 200 * (death + 1)
                wait_until(lambda goal=goal: server.metric("iteration_tokens_total_sum") > goal)
                victim = server.ranks()[0]["pid"]
                os.kill(victim, signal.SIGKILL)
                wait_until(lambda victim=victim: server.ranks()[0]["pid"] != victim)
            wait_until(lambda: server.metric("num_requests_running") == 1)
            assert "given up" not in server.program.log()


def mixed_requests(seed):
    rng, system = random.Random(seed), random_tokens(200, seed)
    for index in range(40):
        own = random_tokens(rng.choice([3, 20, 90, 600]), 100 + index)
        request = {
            "prompt": (system if rng.random() < 0.5 else []) + own,
            "max_tokens": rng.randint(1, 80),
            "n": rng.choice([1, 1, 2, 9]),
            "priority": rng.randint(-1, 1),
            "temperature": 8,
            "seed": index,
            "logprobs": 0,
        }
        if index % 5 == 0:
            request |= {"structured_outputs": {"regex": "[a-f ]{90}"}, "ignore_eos": False}
        yield completion(**request)


@pytest.mark.parametrize("policy", ["fair", "priority"])
def test_turns_drafts_hits_grammars_and_a_lost_rank_change_no_token(conclave, tmp_path, policy):
    model = prediction_blocks.build("deepseek-v4", tmp_path)
    requests = list(mixed_requests(seed=1))
    alone = conclave.serve(model)
    expected = [alone.json(COMPLETIONS, request)["choices"] for request in requests]

    server = conclave.serve(
        model,
        *("--scheduling-policy", policy, "--long-prefill-token-threshold", 40),
        *("--max-num-seqs", 6, "--max-num-batched-tokens", 64, "--kv-cache-tokens", 2048),
        *("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})),
        ranks=3,
    )
    with ThreadPoolExecutor(16) as pool:
        replies = [pool.submit(server.json, COMPLETIONS, request) for request in requests]
        for rank, how in enumerate([signal.SIGKILL, signal.SIGTERM]):
            wait_until(lambda least=5 * (rank + 1): sum(one.done() for one in replies) >= least)
            wait_until(lambda: all(one["state"] == "ready" for one in server.ranks()))
            os.kill(server.ranks()[rank]["pid"], how)
    assert [reply.result()["choices"] for reply in replies] == expected
    assert server.metric("num_preemptions_total") > 0
    assert server.metric("prefix_cache_hits_total") > 0
    assert "resumes on rank" in server.program.log()
