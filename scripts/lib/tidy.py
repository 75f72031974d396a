"""Runs clang-tidy on source files, and remembers each verdict.

A verdict is stored under a digest of all that it depends on: the tool, its configuration, the
compile command, and the contents of the file and of everything that it includes. The checkout's own
path is left out, so that clones share their verdicts.
"""

import argparse
import functools
import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tidy_batches import Unit, make_batches

# The commands are GCC's. Clang does not know all of its warnings, and has others of its own.
EXTRA_FLAGS = ["-Wno-error", "-Wno-unknown-warning-option", "-Wthread-safety"]
TIDY = ["clang-tidy-19", "--quiet", *(f"--extra-arg={flag}" for flag in EXTRA_FLAGS)]
SCAN = ["clang-scan-deps-19", "-format=experimental-full"]


@dataclass(frozen=True)
class Verdict:
    findings: str  # empty if the file is clean
    remembered: bool


def read_units(build: Path, files: list[Path]) -> list[Unit]:
    wanted = {file.resolve() for file in files}
    return [
        Unit(entry["file"], entry["directory"], shlex.split(entry["command"]))
        for entry in json.loads((build / "compile_commands.json").read_text())
        if Path(entry["file"]).resolve() in wanted
    ]


def scan_includes(units: list[Unit], jobs: int) -> dict[str, set[Path]]:
    """What each file reads, itself included. One that cannot be preprocessed is left out."""
    if not units:
        return {}
    entries = [{**vars(unit), "arguments": [*unit.arguments, *EXTRA_FLAGS]} for unit in units]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as database:
        json.dump(entries, database)
        database.flush()
        arguments = [*SCAN, f"-compilation-database={database.name}", "-j", str(jobs)]
        scan = subprocess.run(arguments, stdout=subprocess.PIPE, check=False)
    includes: dict[str, set[Path]] = {}
    for scanned in json.loads(scan.stdout)["translation-units"]:
        for command in scanned["commands"]:
            paths = map(resolve, command["file-deps"])
            includes.setdefault(command["input-file"], set()).update(paths)
    return includes


@functools.cache
def resolve(path: str) -> Path:
    return Path(path).resolve()


def digest(path: Path) -> str:
    return digest_as_of(path, path.stat().st_mtime_ns)


@functools.cache
def digest_as_of(path: Path, _modified: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def configuration_for(folder: Path) -> frozenset[Path]:
    candidates = (parent / ".clang-tidy" for parent in [folder, *folder.parents])
    return frozenset(path for path in candidates if path.exists())


class Checker:
    def __init__(self, build: Path, cache: Path, includes: dict[str, set[Path]]) -> None:
        self.build = build
        self.cache = cache
        self.includes = includes
        self.root = Path.cwd()
        # --version alone would miss a distribution's patches, and it names the host's processor.
        self.tool = [digest(resolve(shutil.which(TIDY[0]) or TIDY[0])), *TIDY]

    def recall(self, unit: Unit) -> Verdict | None:
        entry = self.entry_for(unit)
        return Verdict(entry.read_text(), remembered=True) if entry and entry.exists() else None

    def check(self, batch: list[Unit]) -> list[Verdict]:
        """Only a file that was checked alone is found at fault, since a batch may not compile."""
        entries = [self.entry_for(unit) for unit in batch]
        run = self.run_tidy(batch)
        if run.returncode != 0 and len(batch) > 1:
            named = [unit for unit in batch if f"{unit.file}:" in run.stdout] or batch
            parts = [[unit] for unit in named] + [[unit for unit in batch if unit not in named]]
            return [verdict for part in parts if part for verdict in self.check(part)]
        findings = ""
        if run.returncode != 0:
            report = f"{run.stdout}{run.stderr}{batch[0].file}: exit status {run.returncode}\n"
            findings = report.replace(f"{self.root}/", "")
        for unit, entry in zip(batch, entries, strict=True):
            # A crash is no verdict, and neither is a run during which a file was edited.
            if entry and run.returncode in (0, 1) and entry == self.entry_for(unit):
                with tempfile.NamedTemporaryFile("w", dir=self.cache, delete=False) as draft:
                    draft.write(findings)
                Path(draft.name).replace(entry)
        return [Verdict(findings, remembered=False)] * len(batch)

    def run_tidy(self, batch: list[Unit]) -> subprocess.CompletedProcess[str]:
        *others, last = batch
        command = [*TIDY, "-p", str(self.build), last.file]
        if others:
            command.append("--header-filter=.*")
            command += [f"--extra-arg=--include={unit.file}" for unit in others]
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )

    def entry_for(self, unit: Unit) -> Path | None:
        if unit.file not in self.includes:
            return None
        files = self.includes[unit.file]
        # The naming rules for a header come from the configuration nearest to that header.
        files = files.union(*map(configuration_for, {path.parent for path in files}))
        inputs = [
            self.tool,
            [self.portable(text) for text in [unit.directory, *unit.arguments]],
            sorted((self.portable(str(path)), digest(path)) for path in files),
        ]
        return self.cache / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    def portable(self, text: str) -> str:
        return text.replace(str(self.build), "<build>").replace(str(self.root), "<root>")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Run it in the checkout's root.")
    parser.add_argument("--build", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True, help="holds the verdicts")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()

    options.cache.mkdir(parents=True, exist_ok=True)
    units = read_units(options.build, options.files)
    for file in sorted(
        {file.resolve() for file in options.files} - {resolve(u.file) for u in units}
    ):
        print(f"clang-tidy: skipping {file}, which this build does not compile")
    checker = Checker(options.build.resolve(), options.cache, scan_includes(units, options.jobs))

    recalled = [(unit, checker.recall(unit)) for unit in units]
    verdicts = [verdict for _, verdict in recalled if verdict]
    print("".join(verdict.findings for verdict in verdicts), end="", flush=True)
    batches = make_batches([unit for unit, verdict in recalled if not verdict])
    with ThreadPoolExecutor(options.jobs) as pool:
        for checked in pool.map(checker.check, batches):
            print("".join(verdict.findings for verdict in checked), end="", flush=True)
            verdicts += checked
    remembered = sum(verdict.remembered for verdict in verdicts)
    failed = sum(bool(verdict.findings) for verdict in verdicts)
    print(f"clang-tidy: {remembered} unchanged, {len(verdicts)} in all, {failed} with findings")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
