"""Each setting is applied, harmless, or named: in generation configs, flags and requests."""

import json
import shutil

import pytest
from tokenizers import processors

from tests import tiny_models
from tests.serving.harness import CHAT, COMPLETIONS, QUESTION, completion, random_tokens
from tests.serving.openai_client import openai_client

PROMPT = random_tokens(9)
END = tiny_models.SPECIAL_TOKENS.index(tiny_models.END_TOKEN)
TWO_FAVOURITES = {"logit_bias": {55: 100, 56: 94}}


def with_config(model, folder, config):
    shutil.copytree(model, folder)
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "source",
    [
        "checkpoint",
        "--generation-config",
        "--override-generation-config",
        "--preferred-sampling-params",
    ],
)
def test_every_source_sets_the_same_defaults(conclave, model, tmp_path, source):
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 2}
    config = {**penalties, "skip_special_tokens": False, "eos_token_id": 56, "max_new_tokens": 3}
    folder = with_config(model, tmp_path / "model", config)
    value = folder if source == "--generation-config" else json.dumps(config)
    server = (
        conclave.serve(folder) if source == "checkpoint" else conclave.serve(model, source, value)
    )

    def tokens(**fields):
        return server.complete(PROMPT, max_tokens=3, **fields)["token_ids"]

    # The lead of the first token is gone only with both penalties.
    gap = tiny_models.reference_logits(model, [*PROMPT, 55])[-1]
    bias = {"logit_bias": {55: 100, 56: 97 + (gap[55] - gap[56]).item()}}
    assert tokens(**bias)[:2] == [55, 56]
    for name in penalties:
        assert tokens(**bias, **{name: 0})[:2] == [55, 55]
    assert tokens(logit_bias={56: 100}, ignore_eos=False) == [56]
    assert (
        server.complete(PROMPT, max_tokens=1, logit_bias={END: 100})["text"]
        == tiny_models.END_TOKEN
    )
    usual = server.json(CHAT, {"messages": QUESTION, "ignore_eos": True})["usage"]
    assert usual["completion_tokens"] == 3
    caps = source in ("--generation-config", "--override-generation-config")
    assert len(server.complete(PROMPT, max_tokens=9)["token_ids"]) == (3 if caps else 9)


def test_a_key_that_is_not_applied_is_named(check, model, tmp_path):
    harmless = {"do_sample": True, "num_beams": 1, "use_cache": False, "suppress_tokens": []}
    unused = {"typical_p": 0.5, "no_repeat_ngram_size": 3, "temprature": 0}
    assert check(with_config(model, tmp_path / "plain", harmless))["notices"] == []
    folder = with_config(model, tmp_path / "odd", {**harmless, **unused})
    for report in (check(folder), check(model, "--generation-config", folder)):
        (notice,) = report["notices"]
        assert notice.endswith(", ".join(sorted(unused)))
    for key, value in {**unused, "do_sample": False}.items():
        (fault,) = check(model, "--override-generation-config", json.dumps({key: value}))["faults"]
        assert f"{key} cannot be applied" in fault
    (fault,) = check(with_config(model, tmp_path / "wrong", {"top_p": 80}))["faults"]
    assert "generation_config.json: top_p" in fault
    assert check(tmp_path / "wrong", "--generation-config", "vllm")["loadable"]


def test_other_servers_names_for_a_setting_mean_the_same(server):
    def tokens(**fields):
        return server.complete(PROMPT, **fields)["token_ids"]

    for theirs, ours, value, others in [
        ("max_new_tokens", "max_tokens", 3, {}),
        ("max_output_tokens", "max_tokens", 3, {}),
        ("n_predict", "max_tokens", 3, {}),
        ("min_new_tokens", "min_tokens", 3, {"logit_bias": {END: 100}, "ignore_eos": False}),
        ("repeat_penalty", "repetition_penalty", 9, TWO_FAVOURITES),
        ("sampling_seed", "seed", 3, {"temperature": 2}),
        ("random_seed", "seed", 3, {"temperature": 2}),
    ]:
        assert (
            tokens(**{theirs: value}, **others)
            == tokens(**{ours: value}, **others)
            != tokens(**others)
        )


def test_do_sample_false_is_greedy(server):
    greedy = server.complete(PROMPT)["token_ids"]
    assert server.complete(PROMPT, temperature=5, do_sample=False)["token_ids"] == greedy


def test_other_servers_fields_are_refused_unless_they_ask_for_nothing(server):
    for name, neutral, active in [
        ("watermarking", False, True),
        ("return_prompt_text", False, True),
        ("return_routed_experts", False, True),
        ("typical_p", 1.0, 0.9),
        ("mirostat", 0, 2),
        ("grammar", "", 'root ::= "a"'),
        ("extra_body", {}, {"top_k": 1}),
        ("messages", [], QUESTION),
    ]:
        assert server.complete(PROMPT, max_tokens=1, **{name: neutral})["token_ids"]
        status, text = server.request(COMPLETIONS, completion(PROMPT, **{name: active}))
        assert (status, json.loads(text)["error"]["param"]) == (400, name)


def test_truncation_keeps_the_tokens_that_the_tokenizer_adds(conclave, model, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    start, end = tiny_models.SPECIAL_TOKENS[:2]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{start} $A {end}", special_tokens=[(start, 0), (end, 1)]
    )
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    server = conclave.serve(folder, "--max-model-len", 64)

    def kept(prompt, count, **fields):
        return server.complete(prompt, max_tokens=1, truncate_prompt_tokens=count, **fields)[
            "prompt_token_ids"
        ]

    for text in ("The capital of France is Paris", "so long " * 20_000):
        for count in (2, 3, 6):
            assert kept(text, count) == tokenizer(text, truncation=True, max_length=count).input_ids
        plain = tokenizer(text, add_special_tokens=False).input_ids
        assert kept(text, 4, add_special_tokens=False) == plain[-4:]
    assert kept([0, *PROMPT], 4) == PROMPT[-4:]


def test_an_overflow_has_the_words_and_the_code_that_clients_look_for(conclave, model):
    server = conclave.serve(model, "--max-model-len", 64)
    for path, body in [
        (COMPLETIONS, completion(random_tokens(64))),
        (COMPLETIONS, completion(PROMPT, max_tokens=60)),
        (COMPLETIONS, completion([PROMPT, random_tokens(64)])),
        (COMPLETIONS, completion("a" * 100_000)),
        (CHAT, {"messages": QUESTION * 40, "stream": True}),
    ]:
        status, text = server.request(path, body)
        error = json.loads(text)["error"]
        assert (status, error["code"]) == (400, "context_length_exceeded")
        assert "This model's maximum context length is 64 tokens" in error["message"]


def test_max_logprobs_is_a_limit(conclave, model):
    server = conclave.serve(model, "--max-logprobs", 2)
    assert server.complete(PROMPT, logprobs=2, prompt_logprobs=2)["logprobs"]
    for name in ("logprobs", "prompt_logprobs"):
        status, text = server.request(COMPLETIONS, completion(PROMPT, **{name: 3}))
        assert (status, "from 0 to 2" in text) == (400, True)


def test_the_routes_that_platforms_call(conclave, model):
    server = conclave.serve(model, "--served-model-name", "team/tiny")
    assert [server.request(path)[0] for path in ("/ready", "/readyz")] == [200, 200]
    assert openai_client(server).models.retrieve("team/tiny").id == "team/tiny"
    assert server.json("/v1/models/team/tiny") == server.json("/v1/models")["data"][0]
    assert server.request("/v1/models/other")[0] == 404
    for body, kind in [
        ({"prompt": "a"}, "text_completion"),
        ({"messages": QUESTION}, "chat.completion"),
    ]:
        assert server.json("/invocations", {**body, "max_tokens": 1})["object"] == kind
    assert server.json("/load") == {"server_load": 0}
    events = server.stream(PROMPT, max_tokens=100_000)
    next(events)
    assert server.json("/load") == {"server_load": 1}
