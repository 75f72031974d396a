"""Writes the tests' small checkpoints into a folder, each with transformers' answers beside it."""

import json
import random
import sys
from pathlib import Path

import torch
from gpu_checks.parity import NEW_TOKENS, PROMPT_LENGTHS, Errors, distances, judge

from tests import tiny_models, tiny_recipes

LATENT_CASES = ["deepseek-v2", "deepseek-v4-fused", "deepseek-v4.1", "glm5"]


def logprobs_of(model: Path, tokens: list[int], in_bfloat16: bool = False) -> list[float]:
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
        rows = tiny_models.reference_logits(model, tokens).float().log_softmax(-1)
    return [float(rows[row, token]) for row, token in enumerate(tokens[1:])]


def write_model(name: str, folder: Path) -> Path:
    tiny_models.build(name, folder)
    cases, rounding = [], []
    for length in PROMPT_LENGTHS:
        tokens = random.Random(length).choices(range(tiny_models.TOKENIZER_SIZE), k=length)
        for _ in range(NEW_TOKENS):
            tokens.append(int(tiny_models.reference_logprobs(folder, tokens)[-1].argmax()))
        exact = logprobs_of(folder, tokens)
        cases.append({"prompt": tokens[:length], "greedy": tokens[length:], "logprobs": exact})
        errors = distances(logprobs_of(folder, tokens, in_bfloat16=True), exact)
        rounding.append(Errors(errors, errors[-NEW_TOKENS:]))
    expected = {"cases": cases, "high_error_in_bfloat16": judge(rounding).high}
    (folder / "expected.json").write_text(json.dumps(expected))
    return folder


def main() -> None:
    for name in [
        *tiny_recipes.CASES,
        *tiny_recipes.VARIANT_CASES,
        *tiny_recipes.LINEAR_CASES,
        *LATENT_CASES,
    ]:
        write_model(name, Path(sys.argv[1], name))


if __name__ == "__main__":
    main()
