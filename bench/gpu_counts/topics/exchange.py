"""What the expert exchange sends, at DeepSeek-V3's shapes and the default flags.

tests/gpu/exchange_probe.cc runs the real exchange on emulated GPUs, with one row on each rank, and
the stand-in for NCCL adds up the bytes that it carries. The calls, their communicators and their
sizes are thus observed. The route of a collective inside a communicator is not: the stand-in
follows the ring of NCCL 2.28's source (device/all_gather.h, device/reduce_scatter.h and
graph/connect.cc), which the worker selects with NCCL_ALGO. On 4 machines of 8 little rests on that,
since only communicators with one rank on each machine reach the network.
"""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from gpu_counts.count import Count

KIB = 2**10
PEERS = 31


def counts(build: Path) -> Iterator[Count]:
    seen = json.loads(subprocess.check_output([build / "tests/gpu/exchange_probe"]))
    exact, padded = seen["exact"], seen["padded"]
    for way, limit in (("out", 7.5), ("back", 14)):
        # A padded step takes a row to every peer.
        each = max(exact[way], padded[way] / PEERS)
        yield Count(
            f"Bytes for a row of V3 and a rank that it visits, {way}", each / KIB, limit, "KiB"
        )
    copies = max(padded[f"network_{way}"] / exact[way] for way in ("out", "back"))
    yield Count(
        "Copies of a row that cross the network in a small step, on 4 machines of 8", copies, 3
    )
    yield Count(
        "Sizes of step, up to 256 rows a rank, in which V3 on 16 or 32 ranks reads counts back",
        seen["waiting_steps"],
        0,
    )
