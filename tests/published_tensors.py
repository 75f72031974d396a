"""Sparse checkpoints with the names, types and shapes that a release's own list gives."""

import gzip
import json

from bench.hollow_checkpoint import write_hollow

SHARD_TENSORS = 2000


def write_published(release, folder):
    """Returns the tensors. The tokenizer has as many distinct tokens as Engram expects."""
    listed = json.loads(gzip.decompress((release / "tensors.json.gz").read_bytes()))["tensors"]
    tensors = [(name, each["dtype"], each["shape"]) for name, each in listed.items()]
    config = json.loads((release / "config.json").read_text())
    starts = range(0, len(tensors), SHARD_TENSORS)
    write_hollow(folder, config, [tensors[start : start + SHARD_TENSORS] for start in starts])
    count = config["text_config"].get("engram_compressed_vocab_size", 1)
    vocabulary = {f"w{token}": token for token in range(count)}
    tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tensors
