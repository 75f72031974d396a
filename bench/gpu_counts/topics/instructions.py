"""Instructions a weight in the streamed multiply's loops for quantized weights.

They are counted in the sm_90 machine code of the build's own object file. A loop is what lies
between a label and a branch back to it, with no other loop inside. A decoder's loops are known by
the constants that it masks codes with. Each tensor-core instruction takes 8 weights from a lane,
and each pair of weights passes through one 16-bit multiply, so a loop that has more of the first
than the second can feed serves over 8 rows. Of the others, the one that takes the most weights is
the main loop. The count is all its instructions, over the weights that a lane takes in a trip.
"""

import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpu_counts.count import Count

LIMIT = 3
LANE_WEIGHTS_IN_AN_MMA = 8
# 2^120, which widens an E4M3 number.
FLOAT8_BIAS = "1.32922799578"


@dataclass(frozen=True)
class Decoder:
    name: str
    has: tuple[str, ...]
    lacks: tuple[str, ...] = ()


DECODERS = (
    Decoder("FP8", has=("0x87f087f0", FLOAT8_BIAS)),
    Decoder("FP8 in blocks of 32", has=("0x87f087f0",), lacks=(FLOAT8_BIAS,)),
    Decoder("INT4", has=("0xf000f,",), lacks=("0x81c081c0",)),
    Decoder("MXFP4", has=("0x81c081c0",), lacks=(FLOAT8_BIAS,)),
    Decoder("NVFP4", has=("0x81c081c0", FLOAT8_BIAS)),
)


@dataclass(frozen=True)
class Loop:
    instructions: list[str]

    def count(self, pattern: str) -> int:
        return sum(re.search(pattern, each) is not None for each in self.instructions)

    @property
    def weights(self) -> int:
        return LANE_WEIGHTS_IN_AN_MMA * self.count(r"\bHMMA\.16816")

    def is_of(self, decoder: Decoder) -> bool:
        text = "\n".join(self.instructions)
        decoded = 2 * self.count(r"\bH(MUL|FMA|ADD)2\S*\.BF16")
        return (
            0 < self.weights <= decoded
            and all(constant in text for constant in decoder.has)
            and not any(constant in text for constant in decoder.lacks)
        )


def tool(name: str) -> Path:
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or []
    return next(Path(file.locate()) for file in files if file.name == name)


def assemble_for_hopper(build: Path, ptx: Path) -> Path:
    """For a build that was made for other cards. Hopper's code comes from the same PTX."""
    cache = (build / "CMakeCache.txt").read_text()
    [nvcc] = re.findall(r"^CUDAToolkit_NVCC_EXECUTABLE:\w+=(.*)$", cache, re.MULTILINE)
    cubin = ptx.with_suffix(".cubin")
    subprocess.run([Path(nvcc).with_name("ptxas"), "-arch=sm_90", ptx, "-o", cubin], check=True)
    return cubin


def disassemble(build: Path) -> str:
    kernels = build.resolve() / "kernels/cuda/multiply_streamed.cu.o"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for option in ("--extract-elf", "--extract-ptx"):
            subprocess.check_output([tool("cuobjdump"), option, "all", kernels], cwd=folder)
        cubin = next(folder.glob("*.sm_90.cubin"), None)
        cubin = cubin or assemble_for_hopper(build, next(folder.glob("*.ptx")))
        return subprocess.check_output([tool("nvdisasm"), "--print-code", cubin], text=True)


def innermost_loops(listing: str) -> Iterator[Loop]:
    instructions: list[str] = []
    labels: dict[str, int] = {}
    last_end = 0
    for line in listing.splitlines():
        if label := re.fullmatch(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s*(.*?)\s*;", line):
            instructions.append(instruction[1])
            branch = re.search(r"\bBRA\b.*\((\.L_\w+)\)", instruction[1])
            if branch and branch[1] in labels:
                if labels[branch[1]] >= last_end:
                    yield Loop(instructions[labels[branch[1]] :])
                last_end = len(instructions)


def counts(build: Path) -> Iterator[Count]:
    loops = list(innermost_loops(disassemble(build)))
    for decoder in DECODERS:
        own = [loop for loop in loops if loop.is_of(decoder)]
        if not own:
            raise LookupError(
                f"the streamed multiply has no loop that is known as {decoder.name}'s"
            )
        main = max(own, key=lambda loop: (loop.weights, len(loop.instructions)))
        what = f"Instructions a weight in the {decoder.name} decode loop"
        yield Count(what, len(main.instructions) / main.weights, LIMIT)
