"""The files that the engines load, each written when it is first needed."""

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dummy_models import QWEN3_30B_A3B
from real_model import DEFAULT_MODEL, local_folder
from seeded_model import SeededModel

from comparison.to_gguf import write_gguf
from comparison.to_int4 import write_int4

CONFIG = {**QWEN3_30B_A3B, "num_hidden_layers": 12}


def cached(path: Path, write: Callable[[Path], None]) -> Path:
    """Whatever is at `path` is whole, even after an interrupted run."""
    if not path.exists():
        print(f"writing {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            # Not in this process, whose peak memory its later children would start from.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write, draft).result()
            draft.rename(path)
        os.sync()  # or the disk would be written during a timing
    return path


@dataclass(frozen=True)
class Models:
    folder: Path
    head: str

    def safetensors(self, experts: str = "int4") -> Path:
        path = self.folder / f"qwen3-{experts}-experts-{self.head}-head"
        return cached(path, SeededModel(CONFIG, experts, self.head).write)

    def gguf(self) -> Path:
        source = self.safetensors()
        return cached(source.with_suffix(".gguf"), partial(write_gguf, source))

    def real_int4(self) -> Path:
        return cached(self.folder / f"{Path(DEFAULT_MODEL).name}-int4", _write_real_int4)


def _write_real_int4(folder: Path) -> None:
    write_int4(local_folder(DEFAULT_MODEL), folder)
