"""Whether each kind of layer generates at its real widths, the same with ranks and drafts."""

import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from dummy_models import CUT_V4_FLASH, TINY_V4, Config, model_folder
from gpu_decode import FP8_WEIGHTS
from layer_kinds import CUTS
from server import serve

from gpu_checks.bundle import CONCLAVE, ON_GPU, REHEARSAL
from gpu_checks.runner import Check, Row, ok_if

FLASH_BASE_FORMATS = {**FP8_WEIGHTS, "expert_dtype": "fp8"}


def check_real_widths(name: str, config: Config, drafter: str, context: int) -> Iterator[Row]:
    """Past `context` tokens, the model's indexer has to choose."""
    prompts = [
        random.Random(n).choices(range(config["vocab_size"]), k=n) for n in (5, context + 12)
    ]
    count = 8 if REHEARSAL else 160

    def generate(*more: object) -> tuple[list[Any], float]:
        """The tokens and log-probabilities for each prompt, and how many tokens were drafted."""
        flags = ("--load-format", "dummy", *ON_GPU, "--deterministic", "--kv-cache-dtype", "fp8")
        cache = ("--block-size", 256, "--max-model-len", 2 * context + 256)
        limits = ("--max-num-seqs", 2, "--max-num-batched-tokens", context // 2)
        with (
            model_folder(config) as folder,
            serve(CONCLAVE, folder, *flags, *cache, *limits, *more) as server,
        ):
            # A lookup finds only tokens that repeat.
            bias = {"7": 50, "8": 50} if drafter == "ngram" else {}
            complete = partial(server.complete, max_tokens=count, logprobs=0, logit_bias=bias)
            answers = [
                (choice["token_ids"], choice["logprobs"]["token_logprobs"])
                for choice in ThreadPoolExecutor().map(complete, prompts)
            ]
            return answers, server.metrics()["vllm:spec_decode_num_draft_tokens_total"]

    lookup = {"prompt_lookup_max": 1} if drafter == "ngram" else {}
    drafts = json.dumps({"method": drafter, "num_speculative_tokens": 2, **lookup})
    answers, drafted = generate("--data-parallel-size", 2, "--speculative-config", drafts)
    generated = sum(len(tokens) for tokens, _ in answers)
    yield Row(
        f"{name}, two ranks, FP8 cache, {drafter}",
        ok_if(generated == count * len(prompts) and drafted > 0),
        f"{generated} tokens generated, {drafted:.0f} drafted",
    )
    same = answers == generate()[0]
    detail = "the same bits" if same else "the answers differ"
    yield Row(f"{name} against one rank without drafts", ok_if(same), detail)


def checks() -> Iterator[Check]:
    models = {
        "DeepSeek-V4": ({**(TINY_V4 if REHEARSAL else CUT_V4_FLASH), **FLASH_BASE_FORMATS}, "mtp")
    }
    models |= {
        name: (cut.tiny if REHEARSAL else cut.config, cut.drafter) for name, cut in CUTS.items()
    }
    context = 112 if REHEARSAL else 2048
    for name, (config, drafter) in models.items():
        yield Check(name, 63, partial(check_real_widths, name, config, drafter, context))
