"""Starts servers on emulated GPUs."""

import json
import shutil

from tests.serving.harness import ANY_PORTS, Server

SMALL = ("--kv-cache-tokens", 1024, "--max-num-batched-tokens", 64)
# An emulated layer may take longer than a real one that has hung.
SLOW_LAYERS = ("--stall-timeout-seconds", 600)


def start(conclave, model, *flags, ranks=1):
    return conclave.start("serve", model, *ANY_PORTS, "--data-parallel-size", ranks, *flags)


def serve(conclave, model, *flags, ranks=1):
    server = Server(start(conclave, model, *SMALL, *SLOW_LAYERS, *flags, ranks=ranks), patience=300)
    assert [rank["device"] for rank in server.ranks()] == ["cuda"] * ranks
    return server


def config_only(model, folder, **changes):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("model*"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return folder
