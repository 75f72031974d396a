"""Fails if folders include each other, even through others, and prints the includes at fault.

The children of each folder are compared with one another. A child counts with all that is below it,
and the folder's own files count as one more. So a/x/ may not include b/ while b/ includes a/y/, and
a/ may not include a/x/ while a/x/ includes a/.
"""

import argparse
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

SUFFIXES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".inc"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
# The way to break a cycle is usually its thinnest edge, so only that one is printed whole.
EXAMPLES = 3

# The includes that lead from one folder to another.
Edges = dict[tuple[str, str], list[str]]


def sources_in(root: Path) -> Iterator[Path]:
    for folder, children, files in os.walk(root):
        children[:] = sorted(
            child
            for child in children
            if not child.startswith(".") and not Path(folder, child, "CMakeCache.txt").exists()
        )
        for name in sorted(files):
            if Path(name).suffix in SUFFIXES:
                yield Path(folder, name).relative_to(root)


def side_of(file: Path, common: Path) -> str:
    """Names the child of `common` that holds the file, or else the files of `common` itself."""
    below = file.parent.relative_to(common).parts
    return f"{common / below[0]}/" if below else f"{common}/*"


def read_edges(root: Path) -> Edges:
    sources = dict.fromkeys(sources_in(root))
    edges: Edges = defaultdict(list)
    for source in sources:
        for number, line in enumerate((root / source).read_text().splitlines(), start=1):
            if not (match := INCLUDE.match(line)):
                continue
            places = (Path(os.path.normpath(start / match[1])) for start in (source.parent, Path()))
            header = next((place for place in places if place in sources), None)
            if header and header.parent != source.parent:
                common = Path(os.path.commonpath([source.parent, header.parent]))
                edge = side_of(source, common), side_of(header, common)
                edges[edge].append(f"{source}:{number}: includes {header}")
    return edges


def find_cycle(edges: Edges) -> list[str]:
    """Gives folders of which each includes the next, and the last is the first; or none."""
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for includer, included in edges:
        sorter.add(included, includer)
    try:
        sorter.prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder that includes are relative to")
    root = parser.parse_args().root
    if not root.is_dir():
        parser.error(f"{root} is not a folder")

    edges = read_edges(root)
    status = 0
    while cycle := find_cycle(edges):
        status = 1
        print("Folders include each other:", " -> ".join(cycle))
        thinnest, *others = sorted(pairwise(cycle), key=lambda edge: len(edges[edge]))
        # Without this edge, the next search finds a cycle that needs another mending.
        for include in edges.pop(thinnest):
            print(f"  {include}")
        for edge in others:
            for include in edges[edge][:EXAMPLES]:
                print(f"  {include}")
            if (more := len(edges[edge]) - EXAMPLES) > 0:
                print(f"  and {more} more from {edge[0]} to {edge[1]}")
    return status


if __name__ == "__main__":
    sys.exit(main())
