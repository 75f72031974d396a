"""Speculation changes how many steps an answer takes, and nothing else."""

import functools
import json
import shutil

import psutil
import pytest

from tests import prediction_blocks
from tests.serving.harness import in_parallel, random_tokens, streamed_tokens

# The noise alone picks the tokens, and a draft has the same noise, so it is all but always right.
FORESEEN = {"temperature": 1000, "seed": 5}
DRAFTED = "spec_decode_num_draft_tokens_total"
ACCEPTED = "spec_decode_num_accepted_tokens_total"


def speculating(method, depth, **others):
    config = {"method": method, "num_speculative_tokens": depth, **others}
    if method == "ngram":
        config.update(prompt_lookup_min=1, prompt_lookup_max=3)
    return "--speculative_config", json.dumps(config)


@pytest.fixture(scope="module")
def with_block(tmp_path_factory):
    return functools.cache(
        lambda case: prediction_blocks.build(case, tmp_path_factory.mktemp(case))
    )


def workload():
    """Hot requests suit a random block, and those kept to four tokens suit a lookup."""
    few = {"logit_bias": dict.fromkeys(range(10, 14), 12)}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.1}
    styles = [
        {"temperature": 0, **few},
        {"temperature": 8, "top_p": 0.95, **penalties},
        {"temperature": 1, **few, **penalties},
        {"temperature": 8, "top_k": 200, "prompt_logprobs": 1},
        {"temperature": 2, **few, "min_tokens": 23, "stop_token_ids": [11]},
    ]
    prompts = [
        random_tokens((0, 100, 130)[index % 3]) + random_tokens(1 + 5 * index, seed=index + 1)
        for index in range(10)
    ]
    # Two of these start side by side even in two of V4's blocks, and each then needs both.
    prompts += [random_tokens(110, seed=seed) for seed in range(20, 24)]
    return [
        {
            "prompt": prompt,
            "max_tokens": 50 + index,
            "seed": index,
            "logprobs": 2,
            **styles[index % len(styles)],
        }
        for index, prompt in enumerate(prompts)
    ]


def answer(server, request):
    choice = server.complete(**request)
    del choice["usage"]["prompt_tokens_details"]
    return choice


@pytest.fixture(scope="module", params=prediction_blocks.CASES)
def baseline(request, new_launcher, with_block):
    folder = with_block(request.param)
    with new_launcher() as launcher:
        server = launcher.serve(folder, "--no-enable-prefix-caching")
        assert "spec_decode" not in server.request("/metrics")[1]
        return folder, [answer(server, each) for each in workload()]


PREEMPTING = ["--kv-cache-tokens", 256]
# Each has a number of ranks, flags, and a counter that shows that the case arose.
ARRANGEMENTS = {
    "mtp-three-ranks": (3, speculating("mtp", 4), None),
    "mtp-small-chunks": (2, [*speculating("mtp", 2), "--max-num-batched-tokens", 11], None),
    "mtp-preemption": (1, [*speculating("mtp", 3), *PREEMPTING], "num_preemptions_total"),
    "mtp-prefix-hits": (
        1,
        [*speculating("mtp", 1), "--max-num-seqs", 3],
        "prefix_cache_hits_total",
    ),
    "ngram-two-ranks": (2, speculating("ngram", 5), None),
    "ngram-preemption": (1, [*speculating("ngram", 3), *PREEMPTING], "num_preemptions_total"),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_answers_are_the_same_to_the_bit(conclave, baseline, arrangement):
    folder, expected = baseline
    ranks, flags, counter = ARRANGEMENTS[arrangement]
    server = conclave.serve(folder, *flags, ranks=ranks)
    # The few prompts that share one of V4's blocks might otherwise all start in one step.
    assert answer(server, workload()[2]) == expected[2]
    assert in_parallel(lambda request: answer(server, request), workload()) == expected
    assert 20 < server.metric(ACCEPTED) < server.metric(DRAFTED) - 20
    assert counter is None or server.metric(counter) > 0
    server.wait_until_idle()


@pytest.fixture(scope="module")
def servers(new_launcher, with_block):
    """A plain server, and one with four drafts. One of the latter's two ranks is always idle."""
    folder, limit = with_block("glm4-moe"), ("--max-model-len", 64, "--kv-cache-tokens", 64)
    with new_launcher() as launcher:
        drafting = launcher.serve(folder, *limit, *speculating("mtp", 4), ranks=2)
        yield launcher.serve(folder, *limit), drafting


def test_a_stop_among_accepted_drafts_ends_the_answer_there(servers):
    plain, drafting = servers
    letters = {"logit_bias": dict.fromkeys(range(67, 93), 100), "top_k": 26}
    request = {"prompt": [5], "max_tokens": 11, "logprobs": 1, **FORESEEN, **letters}
    whole = plain.complete(**request)
    assert len(whole["text"]) == 11
    before = drafting.metric(DRAFTED) - drafting.metric(ACCEPTED)
    for place, token in enumerate(whole["token_ids"]):
        for stop in ({"stop": whole["text"][: place + 1][-2:]}, {"stop_token_ids": [token]}):
            for max_tokens in (5, 11):
                stopping = {**request, **stop, "max_tokens": max_tokens}
                assert answer(drafting, stopping) == answer(plain, stopping)
    assert drafting.metric(DRAFTED) - drafting.metric(ACCEPTED) == before


def test_drafts_run_up_to_the_end_of_the_context_and_of_the_cache(servers):
    plain, drafting = servers
    for length in range(54, 64):
        request = {"prompt": random_tokens(length, seed=length), "max_tokens": 64 - length}
        assert answer(drafting, request | FORESEEN) == answer(plain, request | FORESEEN)


def test_the_metrics_count_runs_tokens_and_places(conclave, with_block):
    server = conclave.serve(with_block("glm4-moe"), *speculating("mtp", 3))
    # The first token comes alone, and the rest in steps of 4, 4 and 2.
    events = list(server.stream([5], max_tokens=11, **FORESEEN))
    assert len(streamed_tokens(events)) == 11
    assert server.metric("spec_decode_num_drafts_total") == 3
    assert server.metric(DRAFTED) == server.metric(ACCEPTED) == 7
    by_place = "spec_decode_num_accepted_tokens_per_pos_total"
    assert [server.metric(by_place, position=place) for place in "012"] == [3, 2, 2]


def test_drafting_stops_under_load(conclave, with_block):
    tiers = {"num_speculative_tokens_per_batch_size": [[1, 1, 2], [2, 9, 0]]}
    flags = (*speculating("mtp", 2, **tiers), "--max-num-batched-tokens", 16)
    server = conclave.serve(with_block("glm4-moe"), *flags)
    request = {"prompt": random_tokens(5), "max_tokens": 600, "temperature": 8, "seed": 1}
    expected = server.complete(**request)["token_ids"]
    alone = server.metric(DRAFTED)
    together = in_parallel(lambda _: server.complete(**request)["token_ids"], range(2))
    assert together == [expected] * 2
    assert server.metric(DRAFTED) - alone < alone


@pytest.mark.parametrize("busy", [True, False], ids=["its-own-rank", "an-idle-rank"])
def test_a_stream_outlives_a_rank(conclave, with_block, busy):
    server = conclave.serve(with_block("glm4-moe"), *speculating("mtp", 3), ranks=2)
    request = {"prompt": [5], "max_tokens": 900, "temperature": 4, "seed": 3, "presence_penalty": 1}
    stream = server.stream(**request)
    events = [next(stream)]
    (victim,) = (rank for rank in server.ranks() if rank["running_requests"] == busy)
    psutil.Process(victim["pid"]).kill()
    events += stream
    assert server.json("/cluster")["epoch"] > 1
    plain = conclave.serve(with_block("glm4-moe"))
    assert streamed_tokens(events) == plain.complete(**request)["token_ids"]


def test_the_block_is_loaded_and_counted_only_when_asked_for(conclave, with_block):
    folder = with_block("glm4-moe")
    off, lookup, on = (
        json.loads(conclave.run("check", folder, "--json", *flags).stdout)
        for flags in ((), speculating("ngram", 2), speculating("mtp", 2))
    )
    assert off["rank"] == lookup["rank"]
    assert on["architecture"] == {**off["architecture"], "mtp_block": True}
    # The model has three layers, two of them with experts.
    assert 3 * on["rank"]["kv_bytes_per_token"] == 4 * off["rank"]["kv_bytes_per_token"]
    assert 2 * on["rank"]["expert_bytes"] == 3 * off["rank"]["expert_bytes"]
    ranks = conclave.serve(folder, *speculating("mtp", 1), ranks=2).ranks()
    assert [len(rank["experts"][2]) for rank in ranks] == [6, 6]


@pytest.mark.parametrize(
    ("case", "reason"), [("glm4-moe", "has no MTP block"), ("mixtral", "implemented for Mixtral")]
)
def test_a_model_with_no_block_serves_without_speculation(conclave, tiny_model, case, reason):
    server = conclave.serve(tiny_model(case), *speculating("mtp", 2), ranks=2)
    server.program.wait_for_log(f"serving without speculation: .*{reason}")
    assert len(server.complete([5], max_tokens=4)["token_ids"]) == 4
    assert "spec_decode" not in server.request("/metrics")[1]


def test_more_drafts_than_a_drafter_makes_are_lowered(conclave, with_block, tiny_model):
    for folder, most in ((with_block("glm4-moe"), 4), (tiny_model("deepseek-v4.1"), 5)):
        server = conclave.serve(folder, *speculating("dspark", 7))
        server.program.wait_for_log(f"num_speculative_tokens is lowered from 7 to {most}")
        server.complete([5], max_tokens=2 + most, **FORESEEN)
        assert server.metric(ACCEPTED) == most


def test_part_of_a_block_is_a_fault(conclave, with_block, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(with_block("glm4-moe"), tmp_path / "model")
    tensors = load_file(with_block("glm4-moe") / "model.safetensors")
    del tensors["model.layers.3.eh_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    done = conclave.run("check", folder, *speculating("mtp", 1))
    assert (done.returncode, "model.layers.3.eh_proj" in done.stderr) == (1, True)
    assert conclave.run("check", folder).returncode == 0


@pytest.mark.parametrize("case", prediction_blocks.CASES)
def test_dummy_weights_include_a_block(conclave, with_block, case):
    flags = ("--load-format", "dummy", *speculating("mtp", 2))
    server = conclave.serve(with_block(case), *flags, ranks=2)
    server.complete([5], max_tokens=7, **FORESEEN)
    assert server.metric(ACCEPTED) == 4


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("mtp", "line 1"),
        ("[]", "a JSON object"),
        ("{}", "method must be"),
        ('{"method": "eagle", "model": "x"}', "a draft model of its own is not supported"),
        ('{"method": "eagle"}', 'not "eagle"'),
        ('{"method": "mtp", "depth": 2}', 'unknown key "depth"'),
        ('{"method": "mtp", "num_speculative_tokens": 9}', "from 1 to 8, not 9"),
        ('{"method": "mtp", "num_speculative_tokens": 4294967297}', "from 1 to 8"),
        ('{"method": "mtp", "num_speculative_tokens": "2"}', "a whole number"),
        ('{"method": "mtp", "prompt_lookup_max": 2}', "prompt_lookup_max is only for"),
        ('{"method": "ngram"}', "num_speculative_tokens must be"),
        (
            '{"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_min": 3, '
            '"prompt_lookup_max": 2}',
            "prompt_lookup_min must be a whole number from 1 to 2",
        ),
        ('{"method": "mtp", "num_speculative_tokens_per_batch_size": [1, 4, 2]}', "a list of"),
        (
            '{"method": "mtp", "num_speculative_tokens_per_batch_size": [[1, 4, 1], [4, 8, 0]]}',
            "start must be a whole number from 5",
        ),
    ],
)
def test_a_wrong_config_is_wrong_usage(conclave, config, complaint):
    done = conclave.run("check", "nowhere", "--speculative-config", config)
    assert done.returncode == 2
    assert complaint in done.stderr
