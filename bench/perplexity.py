"""Compares a model's perplexity with the FP8 cache and the 16-bit one, and their sizes.

The default text is from Python's language reference, which comes with the interpreter.
"""

import argparse
import math
import re
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from real_model import DEFAULT_MODEL
from server import DEFAULT_BINARY, Server, serve

PROSE = "\n".join(topics[name] for name in ("objects", "execmodel"))
WORDS = 1450


def first_words(text: str, count: int) -> str:
    """Joins the lines of each paragraph too, so that the model need not guess where they wrap."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
    return "".join(re.findall(r"\s*\S+", "\n\n".join(paragraphs))[:count])


def log_probabilities(server: Server, text: str) -> list[float]:
    """Of each token but the first."""
    positions = server.complete(text, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"][1:]
    return [token["logprob"] for position in positions for token in position.values()]


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def score(options: argparse.Namespace, text: str, cache: str) -> tuple[list[float], int]:
    """Returns the text's log-probabilities, and the cache's bytes a token."""
    flags = ("--device", options.device, "--kv-cache-dtype", cache)
    with serve(options.binary, options.model, *flags) as server:
        return log_probabilities(server, text), server.ranks()[0]["kv_bytes_per_token"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--text", type=Path, help="a file to score instead")
    parser.add_argument("--words", type=int, default=WORDS)
    options = parser.parse_args()

    text = first_words(options.text.read_text() if options.text else PROSE, options.words)
    (wide, wide_bytes), (fp8, fp8_bytes) = (score(options, text, each) for each in ("auto", "fp8"))
    wide_perplexity, fp8_perplexity = perplexity(wide), perplexity(fp8)
    changes = [after - before for before, after in zip(wide, fp8, strict=True)]
    error = statistics.stdev(changes) / math.sqrt(len(changes))

    print(f"{options.model}: {len(wide)} tokens")
    print(f"16-bit cache  perplexity {wide_perplexity:.4f}, {wide_bytes} bytes a token")
    print(f"FP8 cache     perplexity {fp8_perplexity:.4f}, {fp8_bytes} bytes a token")
    print(f"perplexity    {fp8_perplexity / wide_perplexity - 1:+.2%}, standard error {error:.2%}")
    print(f"bytes saved   {1 - fp8_bytes / wide_bytes:.1%}")
    print(
        f"a token's log-probability moves by {statistics.fmean(map(abs, changes)):.4f} on average"
    )


if __name__ == "__main__":
    main()
