"""How often the device waits for the host, and what a step sends it.

bench/step_waits.cc runs the real step loop in the host harness, on a tiny model with an MTP block.
Penalized requests arrive before every step, others finish, and steps grow to 256 rows. It watches
the calls of the CUDA runtime. The device runs dry when the host waits for a stream, or for an event
behind which it has queued no graph and no download. Only after such a wait can the host's own work,
or a round over TCP, keep the device waiting, unless the host is slower than a whole step. The wait
before a graph is recorded, once for each size in an epoch, is left out.

The uploads are those of the real scheduler's plans, averaged over the 16 steps in which each
sequence takes one new page.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpu_counts.count import Count

MODEL = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "vocab_size": 32,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "first_k_dense_replace": 0,
    "n_routed_experts": 2,
    "n_shared_experts": 0,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "max_position_embeddings": 64,
    "eos_token_id": 0,
}
# No verdict on an emulated library is to be remembered.
NO_CACHE = {"XDG_CACHE_HOME": os.devnull}


def observe(build: Path, *arguments: str) -> dict[str, int]:
    # Each GPU is on a machine of its own, so that the exchange also keeps to its legs.
    harness = {"DEVICES": "2", "APART": "1", "MEMORY_MIB": "4096"}
    done = subprocess.run(
        [build / "bench/step_waits", *arguments],
        env=os.environ
        | NO_CACHE
        | {f"CONCLAVE_CUDA_HOST_{name}": value for name, value in harness.items()},
        stdout=subprocess.PIPE,
        text=True,
        timeout=600,
        check=True,
    )
    seen: dict[str, int] = json.loads(done.stdout.splitlines()[-1])
    return seen


def counts(build: Path) -> Iterator[Count]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        for ranks, where in ((1, "on one rank"), (2, "in a group")):
            seen = observe(build, folder, str(ranks))
            mixed = all(
                seen[each] > 0 for each in ("finished", "accepted", "rejected", "recordings")
            )
            if not mixed or seen["most_rows"] <= 240:
                raise RuntimeError(f"the steps were not the ones to be counted: {seen}")
            yield Count(
                f"Points in a step at which the device waits for the host, {where}, "
                "up to 256 rows, with MTP, penalties and arrivals",
                seen["dry_waits"] / seen["steps"],
                0,
            )
    yield Count(
        "Uploads in a step of 256 sequences of 1,200 tokens, with a repetition penalty",
        observe(build)["uploaded_bytes"] / 1024,
        40,
        "KiB",
    )
