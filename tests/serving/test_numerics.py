"""The server computes what transformers does, and the same bits however it is run."""

import json
import shutil

import pytest

from tests import tiny_models, tiny_recipes
from tests.serving.harness import COMPLETIONS, completion, in_parallel, random_tokens

# Two float32 computations of these models differ by about a tenth of this.
TOLERANCE = 2e-4


def assert_equals_transformers(conclave, folder, ranks, original, longest=130):
    flags = ("--dtype", "float32", "--max-num-batched-tokens", 50)
    server = conclave.serve(folder, *flags, ranks=ranks)
    fields = {"max_tokens": 30, "temperature": 1, "seed": 1, "logprobs": 0, "prompt_logprobs": 0}
    prompts = [random_tokens(length, seed=length) for length in (1, 17, longest)]
    choices = in_parallel(lambda prompt: server.complete(prompt, **fields), prompts)

    for prompt, choice in zip(prompts, choices, strict=True):
        tokens = prompt + choice["token_ids"]
        reference = tiny_models.reference_logprobs(original, tokens)
        expected = [reference[row, token].item() for row, token in enumerate(tokens[1:])]
        scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        found = [scores[str(token)]["logprob"] for token, scores in scored]
        found += choice["logprobs"]["token_logprobs"]
        assert found == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("case", tiny_recipes.CASES | tiny_recipes.VARIANT_CASES)
def test_log_probabilities_equal_those_of_transformers(conclave, tiny_model, case, ranks):
    assert_equals_transformers(conclave, tiny_model(case), ranks, original=tiny_model(case))


@pytest.mark.parametrize("case", tiny_recipes.LINEAR_CASES)
def test_linear_attention_equals_that_of_transformers(conclave, tiny_model, case):
    folder = tiny_model(case)
    assert_equals_transformers(conclave, folder, ranks=2, original=folder, longest=245)


def test_a_recurrent_state_is_kept_before_the_tokens_that_open_a_reply(conclave, tiny_model):
    server = conclave.serve(tiny_model("qwen3.5"))
    chat = random_tokens(62)
    server.complete([*chat, 4, 5, 6, 7], max_tokens=1)
    usage = server.complete(chat + random_tokens(30, seed=1), max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 48


# Of the text model, and of its head.
PREFIXES = {"model.": "", "language_model.model.": "language_model.", "model.language_model.": ""}


def move_text_model(folder, prefix):
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    (old,) = (each for each in PREFIXES if f"{each}embed_tokens.weight" in tensors)

    def renamed(name):
        if name.endswith("lm_head.weight"):
            return PREFIXES[prefix] + "lm_head.weight"
        return prefix + name.removeprefix(old) if name.startswith(old) else name

    (folder / "model.safetensors").unlink()
    save_file({renamed(name): each for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("case", "architecture", "prefix"),
    [
        ("gemma3", "Gemma3ForCausalLM", "language_model.model."),
        ("gemma3", "Gemma3ForConditionalGeneration", "model.language_model."),
        ("gemma3-text", "Gemma3ForConditionalGeneration", "model."),
        ("glm4v", "Glm4vForConditionalGeneration", "model."),
        ("glm4-moe", "Glm4MoeForCausalLM", "model.language_model."),
        ("glm4v-moe", "Glm4vMoeForConditionalGeneration", "language_model.model."),
    ],
)
def test_the_prefix_and_the_label_change_nothing(
    conclave, tiny_model, tmp_path, case, architecture, prefix
):
    folder = shutil.copytree(tiny_model(case), tmp_path / "model")
    move_text_model(folder, prefix)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "architectures": [architecture]}))
    assert_equals_transformers(conclave, folder, ranks=2, original=tiny_model(case))


def workload():
    """Greedy and sampled requests of many lengths, some of which share a prefix."""
    return [
        {
            "prompt": random_tokens(40 * (index % 3))
            + random_tokens(1 + 5 * index, seed=index + 1),
            "max_tokens": 90,
            "temperature": index % 2,
            "seed": index,
            "repetition_penalty": 1.2,
            "logprobs": 2,
            "prompt_logprobs": 1 if index % 4 == 3 else None,
        }
        for index in range(12)
    ]


def answer(server, request):
    choice = server.complete(**request)
    return choice["token_ids"], choice["logprobs"], choice.get("prompt_logprobs")


@pytest.fixture(
    scope="module",
    params=[
        "qwen3-moe",
        "mixtral",
        "qwen3",
        "deepseek-v4-fused",
        pytest.param("deepseek-v2", marks=pytest.mark.full),
        pytest.param("glm4-moe", marks=pytest.mark.full),
    ],
)
def baseline(request, new_launcher, tiny_model):
    """A model with each kind of cache, and its answers to one request at a time."""
    folder = tiny_model(request.param)
    with new_launcher() as launcher:
        server = launcher.serve(folder, "--no-enable-prefix-caching")
        answers = [answer(server, request) for request in workload()]
        assert server.metric("prefix_cache_hits_total") == 0
    return folder, answers


# Each has a number of ranks, flags, and a counter that shows that the case arose.
ARRANGEMENTS = {
    "three-ranks": (3, [], None),
    "two-groups": (4, ["--expert-parallel-size", 2], None),
    "small-chunks": (2, ["--max-num-batched-tokens", 7], None),
    "large-blocks": (1, ["--block-size", 48, "--threads", 2], None),
    "preemption": (1, ["--kv-cache-tokens", 256], "num_preemptions_total"),
    "prefix-hits": (1, ["--max-num-seqs", 3], "prefix_cache_hits_total"),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_answers_are_the_same_to_the_bit(conclave, baseline, arrangement):
    folder, expected = baseline
    ranks, flags, counter = ARRANGEMENTS[arrangement]
    server = conclave.serve(folder, *flags, ranks=ranks)
    assert in_parallel(lambda request: answer(server, request), workload()) == expected
    assert counter is None or server.metric(counter) > 0
    server.wait_until_idle()


def test_ranks_may_outnumber_experts(conclave, tiny_model):
    many, one = (conclave.serve(tiny_model("mixtral"), ranks=ranks) for ranks in (6, 1))
    assert any([] in rank["experts"] for rank in many.ranks())
    assert answer(many, workload()[3]) == answer(one, workload()[3])


def test_non_finite_logits_fail_only_their_own_request(conclave, tiny_model, tmp_path):
    from safetensors.torch import load_file, save_file

    poison = 330
    folder = shutil.copytree(tiny_model("mixtral"), tmp_path / "model")
    tensors = load_file(tiny_model("mixtral") / "model.safetensors")
    tensors["model.embed_tokens.weight"][poison] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    server = conclave.serve(folder, "--no-enable-prefix-caching", ranks=2)
    healthy = {"prompt": random_tokens(20), "max_tokens": 100, "logit_bias": {poison: -100}}
    expected = server.complete(**healthy)

    def fail_and_then_reuse_the_pages(index):
        body = completion([poison] * 40, temperature=index % 2, prompt_logprobs=index or None)
        status, text = server.request(COMPLETIONS, body)
        assert (status, "not finite" in text) == (500, True)
        return server.complete(**healthy)

    assert in_parallel(fail_and_then_reuse_the_pages, range(6)) == [expected] * 6
    *_, last = server.stream([5], logit_bias={poison: 100})
    assert "not finite" in last["error"]["message"]
    server.wait_until_idle()
