"""Lists the skips that tests/expected_skips.toml does not expect, and fails if there are any.

It reads the JUnit reports that pytest, GoogleTest and CTest write.
"""

import argparse
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

EXPECTED = Path(__file__).resolve().parents[2] / "tests/expected_skips.toml"
# GoogleTest starts a message with a line for its place in the source.
PLACE = re.compile(r"\A.*:\d+\n")


def skips_in(report: Path) -> Iterator[tuple[str, str]]:
    """Yields the name and the reason of each test that did not run."""
    for case in ElementTree.parse(report).iter("testcase"):
        name = ".".join(filter(None, dict.fromkeys([case.get("classname"), case.get("name")])))
        if (skipped := case.find("skipped")) is not None:
            reason = skipped.get("message", "")
            if reason == "collection skipped":
                # pytest skipped a whole file, and gives (file, line, 'Skipped: reason') as text.
                reason = (skipped.text or "").partition("Skipped: ")[2][:-2]
            yield name, PLACE.sub("", reason).strip() or "no reason is given"
        elif case.get("status") in ("notrun", "disabled"):
            yield name, "it is disabled"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, help="a folder of JUnit reports")
    reports = sorted(parser.parse_args().reports.glob("*.xml"))
    if not reports:
        parser.error("the folder has no report")
    rules = tomllib.loads(EXPECTED.read_text())["skip"]

    unexpected = defaultdict(list)
    for report in reports:
        # GoogleTest names a report after its program, and numbers those of later runs.
        suite = re.sub(r"_\d+$", "", report.stem)
        for name, reason in skips_in(report):
            if not any(
                re.match(rule["reason"], reason) and re.fullmatch(rule.get("suite", ".*"), suite)
                for rule in rules
            ):
                unexpected[reason].append(f"{suite}: {name}")

    for reason, names in unexpected.items():
        print(f"Skipped unexpectedly: {reason}", *names, sep="\n  ")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main())
