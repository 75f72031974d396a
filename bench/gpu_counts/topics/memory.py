"""The activations of DeepSeek-V3 on 16 H800s, at the default flags.

`conclave check` reports them for a sparse checkpoint with the real model's tensors. It sizes the
scratch by a dry run of the real layers, and the exchange's buffers by the code that allocates them.
The total includes 1.5 GiB for NCCL's own buffers, which is an estimate from its source.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dummy_models import V3
from hollow_checkpoint import write_hollow

from gpu_counts.count import Count
from tests.deepseek_releases import v3_shards

GIB = 2**30
DEFAULT_STEP = 2048


def counts(build: Path) -> Iterator[Count]:
    with tempfile.TemporaryDirectory() as folder:
        write_hollow(Path(folder), V3, v3_shards())
        flags = ["--data-parallel-size", "16", "--gpu", "h800", "--json"]
        report = json.loads(subprocess.check_output([build / "conclave", "check", folder, *flags]))
    (card,) = report["devices"]
    if card["max_num_batched_tokens"] < DEFAULT_STEP:
        raise RuntimeError(f"the step was lowered to {card['max_num_batched_tokens']} tokens")
    what = f"Activations of V3 on 16 cards, at the default step of {DEFAULT_STEP:,} tokens"
    yield Count(what, card["activation_bytes"] / GIB, 4, "GiB")
