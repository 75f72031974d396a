"""scripts/lib/folder_cycles.py, on trees in which each file only includes others."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).resolve().parents[2] / "scripts/lib/folder_cycles.py"


def check(root, *includes):
    """Each include is written as "FILE HEADER"."""
    for file, header in map(str.split, includes):
        for name, text in ((file, f'#include "{header}"\n'), (header, "")):
            if not name.startswith(".."):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                with (root / name).open("a") as source:
                    source.write(text)
    result = subprocess.run([sys.executable, CHECK, root], stdout=subprocess.PIPE, text=True)
    return result.returncode, result.stdout.splitlines()


@pytest.mark.parametrize(
    "includes",
    [
        ["a/1.cc b/1.h", "a/1.cc c/1.h", "b/1.h c/1.h"],
        ["a/1.h a/2.h", "a/2.h a/1.h"],
        ["a/top/1.cc a/1.h", "a/1.h a/bottom/1.h"],
        ["a/x/1.h a/y/1.h", "b/y/1.h b/x/1.h"],
    ],
    ids=["layers", "one folder", "a parent between its children", "the same names elsewhere"],
)
def test_these_have_no_cycle(tmp_path, includes):
    assert check(tmp_path, *includes) == (0, [])


@pytest.mark.parametrize(
    ("includes", "folders"),
    [
        (["a/1.cc b/1.h", "b/2.cu a/2.cuh"], {"a/", "b/"}),
        (["a/1.cc b/1.h", "b/2.cc c/1.h", "c/2.cc a/2.h"], {"a/", "b/", "c/"}),
        (["a/1.cc a/x/1.h", "a/x/2.cc a/2.h"], {"a/*", "a/x/"}),
        (["a/b/x/1.cc a/b/y/1.h", "a/b/y/2.cc a/b/x/2.h"], {"a/b/x/", "a/b/y/"}),
        (["a/x/1.cc b/x/1.h", "b/y/1.cc a/y/1.h"], {"a/", "b/"}),
    ],
    ids=["two", "three", "parent and child", "deep", "through different children"],
)
def test_a_cycle_is_printed_with_its_includes(tmp_path, includes, folders):
    status, (heading, *lines) = check(tmp_path, *includes, "other/1.cc a/3.h")
    assert status == 1
    assert set(heading.partition(": ")[2].split(" -> ")) == folders
    assert sorted(lines) == sorted("  {}:1: includes {}".format(*each.split()) for each in includes)


def test_a_relative_include_counts(tmp_path):
    status, lines = check(tmp_path, "a/1.h b/1.h", "b/1.h ../a/1.h")
    assert status == 1
    assert "  b/1.h:1: includes a/1.h" in lines


def test_every_cycle_is_printed_with_the_whole_of_its_thinnest_edge(tmp_path):
    down = [f"a/{number}.cc b/1.h" for number in range(9)]
    up = [f"b/{number}.cc a/1.h" for number in range(5)]
    _, lines = check(tmp_path, *down, *up, "c/1.h d/1.h", "d/1.h c/1.h")
    assert sum(line.startswith("Folders include each other") for line in lines) == 2
    assert sum(line.endswith("includes a/1.h") for line in lines) == 5
    assert "  and 6 more from a/ to b/" in lines


def test_a_build_folder_is_not_read(tmp_path):
    assert check(tmp_path, "a/1.h out/1.h", "out/1.h a/1.h")[0] == 1
    (tmp_path / "out/CMakeCache.txt").touch()
    assert check(tmp_path) == (0, [])
