"""Checks and measures Conclave on a GPU host, from the bundle that scripts/gpu-check builds.

It has four parts, each of which ends within 10 minutes: correctness, families, recovery and speed.
It needs only Python's standard library, and goes on past failures.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from gpu_checks import bundle, correctness, families, recovery, runner, speed


def all_parts(scratch: Path) -> dict[str, list[runner.Check]]:
    return {
        "correctness": correctness.CHECKS,
        "families": list(families.checks()),
        "recovery": recovery.CHECKS,
        "speed": speed.checks(scratch),
    }


def run_part(part: str, checks: list[runner.Check], saved: Path) -> bool:
    """Returns whether no row failed."""

    def report(text: object) -> None:
        print(text, flush=True)
        with saved.open("a") as file:
            print(text, file=file)

    start = time.monotonic()
    report(f"\n## {part}, {time.strftime('%F %T')}\n\n| Check | Result | Detail |\n|---|---|---|")
    passed = True
    for check in checks:
        print(f"== {check.name}", file=sys.stderr, flush=True)
        for row in runner.run(check, bundle.SLOWNESS):
            report(row)
            passed &= row.verdict != "FAIL"
    where = "in the host harness, where speeds mean nothing" if bundle.REHEARSAL else "on this GPU"
    report(
        f"\n{part} {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s {where}"
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="a part, or a word in the name of a check")
    parser.add_argument(
        "--save",
        type=Path,
        default=bundle.BUNDLE.with_suffix(".md"),
        help="the file that each row is added to (default: %(default)s)",
    )
    options = parser.parse_args()
    bundle.set_library_path()
    if bundle.REHEARSAL:
        os.environ.setdefault("CONCLAVE_CUDA_HOST_CAPABILITY", "90")

    def is_chosen(part: str, check: runner.Check) -> bool:
        return not options.words or any(
            word == part or word in check.name for word in options.words
        )

    with tempfile.NamedTemporaryFile() as scratch:
        parts = all_parts(Path(scratch.name))
        names = [check.name for checks in parts.values() for check in checks]
        for word in options.words:
            if word not in parts and not any(word in name for name in names):
                parser.error(f"{word!r} is in none of: {'; '.join([*parts, *names])}")
        chosen = {
            part: [check for check in checks if is_chosen(part, check)]
            for part, checks in parts.items()
        }
        results = [
            run_part(part, checks, options.save) for part, checks in chosen.items() if checks
        ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
