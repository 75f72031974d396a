"""Every kind of cache and state, with all features on at once, gives the bits of a plain run."""

import functools
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bench.dummy_models import model_folder
from bench.layer_kinds import CUTS
from tests import prediction_blocks
from tests.serving.harness import in_parallel, random_tokens, wait_until
from tests.serving.test_speculation import ACCEPTED, DRAFTED, answer, speculating, workload

FP8 = ("--kv-cache-dtype", "fp8")
CRAMPED = ("--kv-cache-tokens", 384, "--max-num-batched-tokens", 37)
TIERS = ("--kv-offloading-size", 0.05)


def requests():
    """Those of the speculation tests, some constrained, and two that share a long prefix."""
    constrained = {"structured_outputs": {"regex": "([a-c]{3} )+"}, "temperature": 4}
    limited = {"allowed_token_ids": list(range(60, 100)), "bad_words": ["a", "bc", "de"]}
    long = {"max_tokens": 40, "temperature": 8, "logprobs": 0}
    return [
        *workload(),
        *(each | constrained for each in workload()[1:4:2]),
        workload()[1] | limited,
        *({"prompt": random_tokens(length, seed=9), "seed": 1, **long} for length in (270, 301)),
    ]


def assert_features_change_nothing(conclave, folder, drafts, flags):
    plain = conclave.serve(folder, *flags, "--no-enable-prefix-caching")
    expected = [answer(plain, request) for request in requests()]

    server = conclave.serve(folder, *flags, *drafts, *CRAMPED, *TIERS, ranks=2)
    ask = functools.partial(answer, server)
    assert [ask(request) for request in requests()[-2:]] == expected[-2:]
    assert server.metric("prefix_cache_hits_total") > 0

    # The survivor abandons its step, and takes over the other's requests and experts.
    generated = server.metric("generation_tokens_total")
    victim = psutil.Process(server.ranks()[1]["pid"])
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(in_parallel, ask, 2 * requests())
        wait_until(lambda: server.metric("generation_tokens_total") > generated + 200)
        victim.kill()
        assert not answers.done()
        assert answers.result() == 2 * expected
    assert server.metric("num_preemptions_total") > 0
    assert server.metric("external_prefix_cache_hits_total") > 0
    assert 20 < server.metric(ACCEPTED) < server.metric(DRAFTED) - 20


@pytest.mark.parametrize(
    ("case", "method", "flags"),
    [
        ("deepseek-v4.1", "dspark", FP8),
        ("qwen3.5-moe", "mtp", ()),
        ("glm5", "mtp", FP8),
        ("qwen3.8-flash-next", "ngram", FP8),
        ("glm5.3-flash", "ngram", ()),
        pytest.param("deepseek-v4-dspark", "dspark", (), marks=pytest.mark.full),
        pytest.param("gpt-oss", "ngram", FP8, marks=pytest.mark.full),
        pytest.param("gemma4-moe", "ngram", (), marks=pytest.mark.full),
    ],
)
def test_features_change_no_answer(conclave, tiny_model, tmp_path, case, method, flags):
    folder = prediction_blocks.build(case, tmp_path) if method == "mtp" else tiny_model(case)
    drafts = speculating(method, {"dspark": 5, "mtp": 4, "ngram": 8}[method])
    assert_features_change_nothing(conclave, folder, drafts, flags)


@pytest.mark.parametrize("name", CUTS)
def test_each_cut_drafts_with_dummy_weights_and_changes_no_token(conclave, name):
    request = {"prompt": random_tokens(150), "max_tokens": 60, "temperature": 3, "seed": 1}
    with model_folder(CUTS[name].tiny) as folder:
        common = (folder, "--load-format", "dummy", *FP8)
        drafting = conclave.serve(*common, *speculating(CUTS[name].drafter, 3), ranks=2)
        assert answer(drafting, request) == answer(conclave.serve(*common), request)
    assert drafting.metric(DRAFTED) > 0
