"""The programs and models of the bundle that scripts/gpu-check builds."""

import os
import site
import subprocess
import sys
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent.parent
CONCLAVE = BUNDLE / "bin/conclave"
MODELS = BUNDLE / "models"
# The one whose sizes select the fast kernels.
MOE = MODELS / "qwen3-moe-aligned"
# What scripts/gpu-check leaves in a bundle of the host harness's programs.
REHEARSAL = (BUNDLE / "rehearsal").exists()
# How many times as long as on a card anything may take.
SLOWNESS = 20 if REHEARSAL else 1
ON_GPU = ("--device", "cuda", *(("--stall-timeout-seconds", 600) if REHEARSAL else ()))
HOST_ENVIRONMENT = dict(os.environ)
# Begins the last line of a program that ran out of time.
KILLED = "killed after"


def set_library_path() -> None:
    """Adds the bundle's libraries, and NCCL and cuBLAS where pip's nvidia packages put them."""
    packages = [*site.getsitepackages(), site.getusersitepackages(), *sys.path]
    folders = [BUNDLE / "lib/conclave", os.environ.get("LD_LIBRARY_PATH", "")]
    if not REHEARSAL:
        folders += [lib for folder in packages for lib in Path(folder).glob("nvidia/*/lib")]
        folders += ["/usr/local/cuda/lib64"]
    os.environ["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys(filter(None, map(str, folders))))


def run_program(*command: object, seconds: float) -> str:
    """Returns its output, which it also shows. A failure is for the caller to find there."""
    try:
        output = subprocess.run(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds * SLOWNESS,
            check=False,
        ).stdout
    except subprocess.TimeoutExpired as late:
        output = (late.stdout or b"") + f"\n{KILLED} {late.timeout} s".encode()
    text = output.decode(errors="replace")
    print(text, file=sys.stderr)
    return text
