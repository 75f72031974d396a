"""Each module here has `counts(build: Path) -> Iterator[Count]`."""

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from gpu_counts.count import Count

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def counts_of(topic: str, build: Path) -> Iterator[Count]:
    yield from importlib.import_module(f"{__name__}.{topic}").counts(build)
