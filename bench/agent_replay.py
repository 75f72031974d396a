"""Replays coding agents' conversations whose prefixes total four times the device's KV cache.

Each agent reads this repository's source files, a piece in each turn. `conclave bench` sends the
same turns with the cache tiers off, with host memory, and with little of that and a disk. The exit
status is 1 if a target was missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from real_model import DEFAULT_MODEL, local_folder
from server import DEFAULT_BINARY, held_log, serve
from tokenizers import Tokenizer

SOURCES = Path(__file__).resolve().parent.parent / "frontend"
OVERSUBSCRIPTION = 4
OUTPUT_TOKENS = 6  # about one for each hundred of input, as agents have it
LEAST_REUSED_PERCENT = 90
LEAST_SPEEDUP = 3


def conversation(source: Path, tokenizer: Tokenizer, turns: int, piece: int) -> dict[str, Any]:
    tokens = tokenizer.encode(source.read_text()).ids
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"{source.name}: review it."}]
    for turn in range(turns - 1):
        function = {"name": "read", "arguments": json.dumps({"part": turn})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        text = tokenizer.decode(tokens[turn * piece :][:piece])
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    return {"messages": messages, "max_tokens": OUTPUT_TOKENS}


def replay(binary: Path, file: Path, flags: Sequence[object]) -> dict[str, Any]:
    with held_log() as log, serve(binary, *flags, log=log) as server:
        command = [str(binary), "bench", "--base-url", server.url, "--conversations", str(file)]
        command += ["--max-concurrency", "2", "--temperature", "0", "--json"]
        return dict(json.loads(subprocess.check_output(command, stderr=log)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--agents", type=int, default=6)
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--piece", type=int, default=48, help="tokens that a turn reads")
    arguments = parser.parse_args()

    folder = local_folder(arguments.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sources = sorted(SOURCES.rglob("*.cc"), key=lambda file: -file.stat().st_size)
    chats = [
        conversation(source, tokenizer, arguments.turns, arguments.piece)
        for source in sources[: arguments.agents]
    ]
    with held_log() as log, serve(arguments.binary, folder, log=log) as server:
        total = sum(server.prompt_tokens(chat["messages"]) for chat in chats)
    device = (folder, "--kv-cache-tokens", total // OVERSUBSCRIPTION)
    print(f"{len(chats)} agents end with {total} tokens; the device holds {device[-1]}")

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "conversations.jsonl")
        file.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        disk = ("--kv-offloading-dir", Path(scratch, "pages"), "--kv-offloading-dir-size", 4)
        tiers = {
            "off": (),
            "host": ("--kv-offloading-ratio", 2 * OVERSUBSCRIPTION),
            "disk": ("--kv-offloading-ratio", 1, *disk),
        }
        reports = {name: replay(arguments.binary, file, (*device, *tiers[name])) for name in tiers}

    print("tiers   reused   tokens/s   speedup")
    met = True
    for name, report in reports.items():
        rate, reused = report["total_token_throughput"], report["reused_percent"]
        speedup = rate / reports["off"]["total_token_throughput"]
        print(f"{name:<6} {reused:6.1f}% {rate:10.0f} {speedup:9.2f}")
        met &= name == "off" or (reused >= LEAST_REUSED_PERCENT and speedup >= LEAST_SPEEDUP)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
