"""Prints the counts as a Markdown table. bench/gpu-counts runs this."""

import argparse
import sys
from pathlib import Path

from gpu_counts import topics


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/gpu-counts")
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("topics", nargs="*", default=topics.NAMES)
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - set(topics.NAMES):
        parser.error(f"there is no topic {min(unknown)!r}; choose among {', '.join(topics.NAMES)}")

    print("| Counted | Count | Limit |\n|---|--:|--:|")
    all_hold = True
    for topic in arguments.topics:
        for count in topics.counts_of(topic, arguments.build):
            print(count, flush=True)
            all_hold &= count.holds
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
