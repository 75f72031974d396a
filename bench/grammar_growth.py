"""Shows how the cost of a constraint grows with its size, for each way in which one can be large.

Each kind is doubled a few times, or until it is refused. `growth` is the processor time to convert
and compile, over that of the line above: 2 is in proportion to the size, and 4 is with its square.
"""

import argparse
import json
import random
import string
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from real_model import DEFAULT_MODEL, local_folder
from server import DEFAULT_BINARY

Json = dict[str, Any]
HERMES, QWEN3_CODER = 0, 1  # as in CallDialect
TEXT = {"type": "string"}


def words(count: int) -> list[str]:
    """They share little, which is the costly case."""
    draw = random.Random(0)
    return [f"{''.join(draw.choices(string.ascii_lowercase, k=7))}{i % 10}" for i in range(count)]


def prose(length: int) -> str:
    return " ".join(words(length // 9 + 1))[:length]


def schema(**keywords: object) -> Json:
    return {"json_schema": json.dumps(keywords, separators=(",", ":"))}


def record(values: list[Any], required: bool = True) -> Json:
    names = words(len(values))
    properties = dict(zip(names, values, strict=True))
    return {"type": "object", "properties": properties, "required": names if required else []}


def tools(dialect: int, parameters: list[Json]) -> Json:
    schemas = map(json.dumps, parameters)
    return {"dialect": dialect, "tools": dict(zip(words(len(parameters)), schemas, strict=True))}


def usual_tools(dialect: int, count: int) -> Json:
    kinds = [TEXT, {"type": "integer"}, {"enum": ["on", "off"]}, {"type": "array", "items": TEXT}]
    named = [{f"{name}_{i}": kind for i, kind in enumerate(kinds)} for name in words(count)]
    return tools(dialect, [{"type": "object", "properties": each} for each in named])


def bounded(length: int) -> Json:
    return {"type": "string", "maxLength": length}


# Each has its first size.
KINDS: dict[str, tuple[int, Callable[[int], Json]]] = {
    "enum": (1250, lambda n: schema(enum=words(n))),
    "numbered_enum": (1750, lambda n: schema(enum=[f"w{i}x" for i in range(n)])),
    "enum_of_objects": (125, lambda n: schema(enum=[{"a": word} for word in words(n)])),
    "one_of_constants": (500, lambda n: schema(oneOf=[{"const": word} for word in words(n)])),
    "choice": (1500, lambda n: {"choice": {"texts": words(n)}}),
    "shared_start": (7500, lambda n: {"choice": {"texts": [prose(n) + end for end in "ab"]}}),
    "literal": (15_000, lambda n: schema(const=prose(n))),
    "regex_literal": (15_000, lambda n: {"regex": prose(n)}),
    "regex_alternation": (1500, lambda n: {"regex": "|".join(words(n))}),
    "pattern_alternation": (250, lambda n: schema(pattern=f"^({'|'.join(words(n))})$")),
    "ebnf_rules": (
        500,
        lambda n: {
            "grammar": "root ::= r0\n"
            + "".join(f'r{i} ::= "{word}" r{i + 1} | "."\n' for i, word in enumerate(words(n)))
            + f'r{n} ::= "."'
        },
    ),
    "required_properties": (250, lambda n: schema(**record([TEXT] * n))),
    "optional_properties": (250, lambda n: schema(**record([TEXT] * n, required=False))),
    "open_properties": (125, lambda n: schema(**record([TEXT] * n), additionalProperties=True)),
    "tools": (50, lambda n: usual_tools(HERMES, n)),
    "tagged_tools": (50, lambda n: usual_tools(QWEN3_CODER, n)),
    "max_length": (16, lambda n: schema(**bounded(n))),
    "tagged_max_length": (16, lambda n: tools(QWEN3_CODER, [record([bounded(n)])])),
    "many_max_lengths": (16, lambda n: schema(**record([bounded(i + 1) for i in range(n)]))),
    "counted_properties": (
        50,
        lambda n: schema(**record([TEXT] * n, required=False), maxProperties=n // 2),
    ),
    "max_items": (16, lambda n: schema(type="array", items=TEXT, maxItems=n)),
    "regex_repeat": (16, lambda n: {"regex": f"[^<]{{1,{n}}}<"}),
    "regex_fields": (16, lambda n: {"regex": "".join(f"{word}: [^,]*," for word in words(n))}),
}


def costs(probe: "subprocess.Popen[str]", kind: str, steps: int) -> Iterator[tuple[int, Json]]:
    assert probe.stdin
    assert probe.stdout
    first, make = KINDS[kind]
    for size in (first << step for step in range(steps)):
        print(json.dumps(make(size)), file=probe.stdin, flush=True)
        cost = json.loads(probe.stdout.readline())
        yield size, cost
        if cost["refusal"]:
            return


def report(probe: "subprocess.Popen[str]", kind: str, steps: int) -> None:
    print(f"{kind}\n     size    KiB  convert s  compile s  growth  MiB  ms a mask")
    earlier = None
    for size, cost in costs(probe, kind, steps):
        seconds = cost["convert"] + cost["compile"]
        line = f"{size:9} {cost.get('bytes', 0) >> 10:6}"
        line += f" {cost['convert']:10.3f} {cost['compile']:10.3f}"
        if cost["refusal"]:
            print(f"{line}  {cost['refusal']}")
            return
        growth = f"{seconds / earlier:7.1f}" if earlier else " " * 7
        mask = 1000 * cost["masks"] / cost["tokens"]
        print(f"{line} {growth} {cost['compiled_bytes'] >> 20:4} {mask:10.2f}", flush=True)
        earlier = seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"of {', '.join(KINDS)}")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or folder, for its tokens")
    parser.add_argument("--probe", type=Path, default=DEFAULT_BINARY.parent / "bench/grammar_cost")
    parser.add_argument("--steps", type=int, default=6, help="the most sizes of one kind")
    options = parser.parse_args()
    command = [options.probe, local_folder(options.model) / "tokenizer.json"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as probe:
        for kind in options.kinds:
            report(probe, kind, options.steps)


if __name__ == "__main__":
    main()
