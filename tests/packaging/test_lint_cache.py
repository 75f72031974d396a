"""A remembered clang-tidy verdict must never outlive a change that could alter it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TIDY = Path(__file__).resolve().parents[2] / "scripts/lib/tidy.py"

pytestmark = pytest.mark.skipif(
    not shutil.which("clang-tidy-19"), reason="clang-tidy-19 is missing; scripts/test installs it"
)


def make_checkout(folder):
    (folder / "build").mkdir(parents=True)
    (folder / ".clang-tidy").write_text("Checks: -*,modernize-use-nullptr\nWarningsAsErrors: '*'\n")
    (folder / "number.h").write_text("#ifndef Number\n#define Number int\n#endif\n")
    source = folder / "main.cc"
    source.write_text('#include "number.h"\nNumber zero = 0;\nint* null = 0;  // NOLINT\n')
    command = shlex.join(["/usr/bin/c++", "-Wall", "-c", str(source)])
    entry = {"directory": str(folder / "build"), "file": str(source), "command": command}
    (folder / "build/compile_commands.json").write_text(json.dumps([entry]))
    return folder


def add_sources(checkout, **sources):
    database = checkout / "build/compile_commands.json"
    (first,) = entries = json.loads(database.read_text())
    for name, text in sources.items():
        (checkout / f"{name}.cc").write_text(text)
        entries.append({key: first[key].replace("main.cc", f"{name}.cc") for key in first})
    database.write_text(json.dumps(entries))


def lint(checkout):
    sources = [source.name for source in checkout.glob("*.cc")]
    command = [sys.executable, TIDY, "--build=build", "--cache=../cache", *sources]
    run = subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, text=True, check=False)
    return run.returncode, run.stdout


def test_another_checkout_shares_the_verdict(tmp_path):
    summary = "clang-tidy: {} unchanged, 1 in all, 0 with findings\n"
    assert lint(make_checkout(tmp_path / "first")) == (0, summary.format(0))
    assert lint(make_checkout(tmp_path / "a second")) == (0, summary.format(1))


@pytest.mark.parametrize(
    ("file", "old", "new", "finding"),
    [
        ("main.cc", "// NOLINT", "", "use nullptr"),
        ("main.cc", "number.h", "absent.h", "file not found"),
        ("number.h", "int", "int*", "use nullptr"),
        ("build/compile_commands.json", "-Wall", "-DNumber=int*", "use nullptr"),
        (".clang-tidy", "-*,", "-*,cppcoreguidelines-avoid-non-const-global-*,", "non-const"),
    ],
)
def test_a_change_brings_a_new_verdict(tmp_path, file, old, new, finding):
    checkout = make_checkout(tmp_path / "checkout")
    assert lint(checkout)[0] == 0
    (checkout / file).write_text((checkout / file).read_text().replace(old, new))
    for _ in ["found", "remembered"]:
        status, output = lint(checkout)
        assert status == 1
        assert finding in output


def test_a_finding_within_a_batch_is_blamed_on_its_file_alone(tmp_path):
    checkout = make_checkout(tmp_path / "checkout")
    add_sources(checkout, faulty="int* pointer = 0;\n", last="int one = 1;\n")
    status, output = lint(checkout)
    assert (status, output.count("use nullptr")) == (1, 1)
    assert "faulty.cc:1:" in output
    assert output.endswith("3 in all, 1 with findings\n")


def test_files_that_clash_in_a_batch_are_still_clean(tmp_path):
    checkout = make_checkout(tmp_path / "checkout")
    add_sources(checkout, twin="  static int zero = 0;\n")
    assert lint(checkout) == (0, "clang-tidy: 0 unchanged, 2 in all, 0 with findings\n")
