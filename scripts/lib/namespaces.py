"""Fails if a folder's code is outside its namespace, or if two files define the same name.

Two types of one name break the one-definition rule, and no linker says so: it keeps one's inline
functions for both. This reads formatted code, in which a namespace's members start in column one.
"""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from folder_cycles import sources_in

# Programs of their own, whose names may repeat.
NOT_THE_PRODUCT = {"bench", "tests"}
OPENS = re.compile(r"namespace (?:([\w:]+) )?\{")
CLOSES = re.compile(r"\}  // namespace")
TYPE = re.compile(
    r"(?:struct|class|union|enum class|enum) (?:\[\[.*?\]\] |[A-Z_]{4,} |\w+\(.*?\) )*"
    r"([\w:]+)(?: final)?(?: [:{]|$)"
)
FUNCTION_OR_VALUE = re.compile(r"[^(=]*?([\w:]+)(?:(\([^)]*)| =|\{)")
INLINE = re.compile(r"(?:\w+ )?(?:inline|constexpr) ")
# What a file may say in another folder's namespace.
FORWARD_DECLARATION = re.compile(r"(?:struct|class) \w+;")


def shared_name(line: str, follows_template: bool) -> str | None:
    """The type, or the inline function or value, that a line defines."""
    if found := TYPE.match(line):
        return found[1]
    is_inline = INLINE.match(line) or (follows_template and not line.endswith(";"))
    if is_inline and (found := FUNCTION_OR_VALUE.match(line)):
        # Overloads differ in their parameters' types, not in those parameters' names.
        parameters = re.sub(r" \w+(,|$)", r"\1", found[2] or "")
        return found[1] + (parameters and parameters + ")")
    return None


def members(file: Path) -> Iterator[tuple[str, str | None, int]]:
    """Each declaration's namespace, the name that other files can share, and its line."""
    namespaces: list[str | None] = []
    follows_template = False
    for number, line in enumerate(file.read_text().splitlines(), start=1):
        if opened := OPENS.match(line):
            namespaces.append(opened[1])
        elif CLOSES.match(line):
            del namespaces[-1:]
        elif line[:1].isalpha() and not FORWARD_DECLARATION.match(line):
            name = None if None in namespaces else shared_name(line, follows_template)
            yield "::".join(filter(None, namespaces)), name, number
        follows_template = line.startswith("template <")


def find_faults(root: Path) -> Iterator[str]:
    places: dict[str, dict[Path, int]] = defaultdict(dict)
    for file in sources_in(root):
        folder = file.parts[0]
        if folder in NOT_THE_PRODUCT:
            continue
        own = "conclave" if folder == "base" else f"conclave::{folder}"
        for namespace, name, line in members(root / file):
            if name:
                places[f"{namespace}::{name}"][file] = line
            # What extends a library is in that library's namespace, and main is in none.
            is_ours = namespace.split("::")[0] == "conclave" or (name and not namespace)
            if is_ours and not f"{namespace}::".startswith(f"{own}::"):
                yield f"{file}:{line}: this is outside the namespace {own}"
    for name, files in places.items():
        if len(files) > 1:
            yield f"{name} is defined in " + " and ".join(f"{f}:{n}" for f, n in files.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the checkout")
    faults = list(find_faults(parser.parse_args().root))
    print(*faults, sep="\n", end="\n" if faults else "")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
