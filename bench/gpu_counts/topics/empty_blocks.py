"""The share of blocks that find no work in a rank's two expert multiplies.

tests/gpu/empty_blocks_probe.cc makes the jobs of a padded step, whose capacity is every assignment
of the group, and routes its rows uniformly at random. It asks the product which kernel takes each
job and with how many blocks, then runs that kernel's own search for tiles in the host harness, and
checks that the tiles hold as many outputs as the job. The card has an H800's 132 multiprocessors;
one with fewer has fewer blocks to fill.
"""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from gpu_counts.count import Count

LIMIT_PERCENT = 10
MULTIPROCESSORS = 132

# Ranks, rows a rank, then experts, experts a row, and the hidden and the experts' widths.
GROUPS = {
    "DeepSeek-V3": (16, (1, 8, 32, 128), (256, 8, 7168, 2048)),
    "V4-Flash": (8, (8, 64), (256, 6, 4096, 2048)),
}


def counts(build: Path) -> Iterator[Count]:
    probe = build / "tests/gpu/empty_blocks_probe"
    for model, (ranks, steps, shape) in GROUPS.items():
        for rows in steps:
            command = map(str, (probe, MULTIPROCESSORS, ranks, rows, *shape))
            kernel, blocks, empty = subprocess.check_output(list(command), text=True).split()
            what = (
                f"Empty blocks in the experts' {kernel} multiplies, {model}, {ranks} x {rows} rows"
            )
            yield Count(what, 100 * int(empty) / int(blocks), LIMIT_PERCENT, "%")
