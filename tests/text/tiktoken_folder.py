"""Writes a small vocabulary in the form of Kimi's releases."""

import base64
import json

import tiktoken

from tests.text.test_tokenizer import FAMILIES, KIMI

# By their distance from the last rank. Kimi's markers of calls and of reasoning are not special.
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<think>", 12: "</think>", 255: "[PAD]"}


def write_tiktoken(folder):
    """Returns the same vocabulary as an encoding of the tiktoken package."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    byte_of = {chr(byte): byte for byte in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}
    words = [word for word in FAMILIES["kimi"]()["model"]["vocab"] if not word.startswith("<")]
    tokens = [bytes(map(byte_of.get, word)) for word in words]
    # No merge leads to xqzjw, and two lead to each of the longer runs.
    tokens = [b"<", b"xqzjw", b"qq", b"qqq", b"qqqqq", *tokens]
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))

    named = {len(ranks) + place: text for place, text in NAMED.items()}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": {
            str(token): {"content": text, "special": "think" not in text}
            for token, text in named.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    added = range(len(ranks), len(ranks) + 256)
    special = {named.get(token, f"<|reserved_token_{token}|>"): token for token in added}
    return tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=special)
