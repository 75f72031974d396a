"""Whether a GPU's log-probabilities are those of transformers, rounding aside."""

import json
import math
import operator
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from server import Server, serve

# Attention cuts a context into splits of this many tokens. A sequence with up to 64 rows in a step
# gets a block for each, whose results are then merged.
SPLIT_TOKENS = 256
NEW_TOKENS = 12
# In steps of SPLIT_TOKENS, the longest is left with 60 rows to score across three splits.
PROMPT_LENGTHS = (1, 17, 150, 2 * SPLIT_TOKENS + 60 - NEW_TOKENS)
SERVER_FLAGS = ("--kv-cache-tokens", 4096, "--max-num-batched-tokens", SPLIT_TOKENS)

# bfloat16 keeps 8 bits, so each rounded activation is off by up to 0.4%, and these models' logits
# spread by 2.5. A median shows what harms most tokens.
MEDIAN_ERROR = 0.05
# This shows what harms only some. Rounding may flip a near-tie in routing, which moves a token as
# far as a fault would, so the worst tenth are left out.
HIGH_ERROR = 0.15
FEWEST_LEFT_OUT = 3
# A model with many near-ties is allowed this many times what transformers itself errs in bfloat16.
ROUNDING_ALLOWANCE = 2


@dataclass(frozen=True)
class Errors:
    """Of one sequence: how far each log-probability is from the reference's."""

    scored: Sequence[float]  # as a prompt, from its second token on
    decoded: Sequence[float]


@dataclass(frozen=True)
class Judgement:
    median: float  # over all sequences: of the scored tokens or the decoded, whichever is worse
    high: float  # the 90th percentile of the worst stretch
    where: str
    high_limit: float = HIGH_ERROR

    @property
    def passed(self) -> bool:
        return self.median < MEDIAN_ERROR and self.high < self.high_limit

    def __str__(self) -> str:
        high = f"{self.high:.3f} (limit {self.high_limit:.2f}) {self.where}"
        return f"median error {self.median:.4f}; 90th percentile {high}"


def _stretches(errors: Errors) -> Iterator[tuple[Sequence[float], str]]:
    """A fault in a late split harms few of a prompt's tokens, so each split is judged apart."""
    length = len(errors.scored) + 1
    for first in range(0, len(errors.scored), SPLIT_TOKENS):
        yield errors.scored[first : first + SPLIT_TOKENS], f"from token {first} of {length}"
    yield errors.decoded, f"in decoding, of {length}"


def _high_percentile(errors: Sequence[float]) -> float:
    kept = sorted(errors)[: -max(len(errors) // 10, FEWEST_LEFT_OUT)]
    return kept[-1] if kept else 0


def judge(sequences: Sequence[Errors]) -> Judgement:
    scored = [error for sequence in sequences for error in sequence.scored]
    decoded = [error for sequence in sequences for error in sequence.decoded]
    if not all(map(math.isfinite, scored + decoded)):
        return Judgement(math.inf, math.inf, "since a log-probability is not finite")
    if len(decoded) < 2 * len(sequences):
        return Judgement(math.inf, math.inf, "since decoding parts from the reference at once")
    high, where = max(
        (_high_percentile(errors), where)
        for sequence in sequences
        for errors, where in _stretches(sequence)
    )
    return Judgement(max(statistics.median(scored), statistics.median(decoded)), high, where)


def _answer(server: Server, case: dict[str, Any]) -> tuple[list[float], list[float]]:
    prompt, greedy = case["prompt"], case["greedy"]
    scored = server.complete(prompt + greedy, max_tokens=1, prompt_logprobs=0)
    rows = zip((prompt + greedy)[1:], scored["prompt_logprobs"][1:], strict=True)
    decoded = server.complete(prompt, max_tokens=len(greedy), logprobs=0)
    # Once rounding has changed a token, the reference no longer applies.
    same = [*map(operator.eq, decoded["token_ids"], greedy), False].index(False)
    logprobs = decoded["logprobs"]["token_logprobs"][:same]
    return [row[str(token)]["logprob"] for token, row in rows], logprobs


def distances(found: list[float], expected: list[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(found, expected, strict=False)]


def measure(binary: Path, model: Path, *flags: object) -> list[Errors]:
    """Serves a model that scripts/lib/reference_models.py wrote, and asks it its prompts."""
    cases = json.loads((model / "expected.json").read_text())["cases"]
    with serve(binary, model, *SERVER_FLAGS, *flags) as server:
        answers = list(ThreadPoolExecutor().map(lambda case: _answer(server, case), cases[:-1]))
        # Beside others, it would be cut into other chunks.
        answers.append(_answer(server, cases[-1]))
    return [
        Errors(
            distances(scored, case["logprobs"]),
            distances(decoded, case["logprobs"][len(case["prompt"]) - 1 :]),
        )
        for case, (scored, decoded) in zip(cases, answers, strict=True)
    ]


def check(binary: Path, model: Path, *flags: object) -> Judgement:
    rounding = json.loads((model / "expected.json").read_text())["high_error_in_bfloat16"]
    limit = max(HIGH_ERROR, ROUNDING_ALLOWANCE * rounding)
    return replace(judge(measure(binary, model, *flags)), high_limit=limit)
