"""A wrong prediction block changes no output, so its own log-probabilities are compared here."""

import json
import shutil
import subprocess

import pytest

from tests import deepseek_v41, prediction_blocks, tiny_models
from tests.serving.harness import random_tokens

TOLERANCE = 2e-4
DEPTH = 3
DSPARK_ROWS = 5
MAX_TOKENS = 10
PAGE_END = 128
# So hot that the shared noise often makes a random block agree with the model.
TEMPERATURE = 5


@pytest.fixture
def probe(build_folder):
    def run(
        folder, prompts, step_tokens=37, depth=DEPTH, tokens=MAX_TOKENS, temperature=TEMPERATURE
    ):
        command = [build_folder / "tests/worker/draft_probe", folder, depth, step_tokens]
        command += [tokens, temperature, *(",".join(map(str, each)) for each in prompts)]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def assert_equals_reference(reference, prompt, seen):
    expected = reference.logprobs(prompt)
    assert [position for position, _ in seen["prompt"]] == [*range(seen["cached"] + 2, len(prompt))]
    for position, logprob in seen["prompt"]:
        assert logprob == pytest.approx(
            expected[position - 2, prompt[position]].item(), abs=TOLERANCE
        )

    tokens = prompt + seen["tokens"]
    useful = [draft for draft in seen["drafts"] if draft["position"] < len(tokens)]
    assert len(useful) > DEPTH
    for draft in useful:
        if draft["is_first"]:
            known, chain = tokens[: draft["position"]], []
        expected = reference.logprobs(known, chain)[-1]
        for token, logprob in draft["top"]:
            assert logprob == pytest.approx(expected[token].item(), abs=TOLERANCE), len(chain)
        chain.append(draft["token"])


@pytest.mark.parametrize("case", prediction_blocks.CASES + prediction_blocks.MORE_CASES)
def test_drafts_are_right_after_chunks_rejections_and_prefix_hits(probe, case, tmp_path):
    folder = prediction_blocks.build(case, tmp_path)
    first = random_tokens(PAGE_END + 10)
    # A page's last row takes the token after it, so the third prompt cannot reuse that page.
    others = [first[:shared] + random_tokens(9, seed=shared) for shared in (PAGE_END + 1, PAGE_END)]
    prompts = [first, *others]
    runs = probe(folder, prompts)
    assert [seen["cached"] for seen in runs[:2]] == [0, PAGE_END]
    assert runs[2]["cached"] < PAGE_END
    assert 0 < sum(seen["accepted"] for seen in runs) < 2 * MAX_TOKENS
    reference = prediction_blocks.Reference(folder)
    for prompt, seen in zip(prompts, runs, strict=True):
        assert_equals_reference(reference, prompt, seen)


@pytest.mark.parametrize("case", deepseek_v41.CASES)
def test_every_row_of_dspark_is_right_after_chunks_rejections_and_prefix_hits(
    probe, case, tmp_path
):
    folder = tiny_models.build(case, tmp_path)
    first = random_tokens(PAGE_END + 6)
    prompts = [first, first[: PAGE_END + 1] + random_tokens(9, seed=1), random_tokens(2)]
    runs = probe(folder, prompts, depth=DSPARK_ROWS, tokens=20)
    assert [seen["cached"] for seen in runs] == [0, PAGE_END, 0]
    assert 0 < sum(seen["accepted"] for seen in runs) < 40
    reference = deepseek_v41.load(folder)
    for prompt, seen in zip(prompts, runs, strict=True):
        tokens = prompt + seen["tokens"]
        context = reference.run(tokens).context
        for block in blocks_of(seen, len(tokens)):
            known = tokens[: block[0]["position"]]
            expected = reference.draft(context, known, [draft["token"] for draft in block])
            for row, draft in zip(expected, block, strict=True):
                for token, logprob in draft["top"]:
                    assert logprob == pytest.approx(row[token].item(), abs=TOLERANCE)


def blocks_of(seen, length):
    drafts = seen["drafts"]
    blocks = [drafts[first : first + DSPARK_ROWS] for first in range(0, len(drafts), DSPARK_ROWS)]
    return [block for block in blocks if block[0]["position"] < length]


def test_every_row_of_dspark_has_the_log_probability_that_nemo_lists(probe, reference_models):
    folder = reference_models / "deepseek-v41-dspark"
    compared = [0] * DSPARK_ROWS
    for case in json.loads((folder / "expected.json").read_text())["prompts"]:
        prompt, greedy = case["tokens"], case["greedy"]
        (seen,) = probe(folder, [prompt], depth=DSPARK_ROWS, tokens=len(greedy), temperature=0)
        assert seen["tokens"] == greedy
        tokens = prompt + greedy
        for block in blocks_of(seen, len(tokens)):
            listed = case["draft_block_logprobs"][block[0]["position"] - 2]
            # The list follows the true tokens, so it holds up to the first wrong draft.
            for row, (draft, expected) in enumerate(zip(block, listed, strict=False)):
                true = tokens[draft["position"]]
                if true in dict(draft["top"]):
                    assert dict(draft["top"])[true] == pytest.approx(expected, abs=TOLERANCE)
                    compared[row] += 1
                if draft["token"] != true:
                    break
    assert min(compared) > 10


def test_the_blocks_own_embedding_and_head_are_optional(probe, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = prediction_blocks.build("glm4-moe", tmp_path)
    complete = shutil.copytree(folder, tmp_path / "complete")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.3.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.layers.3.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, complete / "model.safetensors")
    assert probe(complete, [random_tokens(9)]) == probe(folder, [random_tokens(9)])


def test_a_float_block_that_the_labels_do_not_exclude_loads(probe, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    folder = prediction_blocks.build("glm4-moe", tmp_path)
    quantized = shutil.copytree(folder, tmp_path / "quantized")
    floats = load_file(quantized / "model.safetensors")
    codes = dict(floats)
    for name, weight in floats.items():
        if name.endswith("_proj.weight") and ".layers.3." not in name:
            codes[name] = (64 * weight).to(torch.float8_e4m3fn)
            codes[f"{name}_scale"] = torch.full((len(weight), 1), 1 / 64)
            floats[name] = codes[name].to(weight.dtype) / 64
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    (quantized / "model.safetensors").unlink()
    save_file(codes, quantized / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "ignored_layers": ["lm_head"]}
    (quantized / "config.json").write_text(json.dumps(config))

    prompt = random_tokens(20)
    assert_equals_reference(
        prediction_blocks.Reference(folder), prompt, *probe(quantized, [prompt])
    )
