"""Compares decode speed with transformers on the CPU, and measures peak memory and idle load.

The engines take turns, so that a disturbance falls on both. Decode speed counts the tokens after
the first. transformers runs in both bfloat16 and float32, and the ratio is against the faster.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from real_model import DEFAULT_MODEL, local_folder
from server import DEFAULT_BINARY, Server, peak_resident_bytes, processor_seconds, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTION = "Explain how a mixture-of-experts language model chooses its experts, and why it helps."
MIB = 1 << 20

# From a prompt and a count to the time of each new token.
Engine = Callable[[Sequence[int], int], list[float]]


def transformers_engine(folder: Path, dtype: torch.dtype) -> Engine:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    @torch.inference_mode()
    def token_times(prompt: Sequence[int], count: int) -> list[float]:
        tokens, cache, times = torch.tensor([prompt]), None, []
        for _ in range(count):
            output = model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            times.append(time.perf_counter())
        return times

    return token_times


def compare_speed(engines: dict[str, Engine], prompt: list[int], count: int, rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for engine in engines.values():
        engine(prompt, 4)
    for _ in range(rounds):
        for name, engine in engines.items():
            times = engine(prompt, count)
            rates[name].append((count - 1) / (times[-1] - times[0]))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, values in rates.items():
        print(f"{name:22} {medians[name]:6.1f} tokens/s ({min(values):.1f} to {max(values):.1f})")
    ours = medians.pop("conclave")
    print(f"{'decode ratio':22} {ours / max(medians.values()):6.2f}")


def report_memory(server: Server, folder: Path, cached_tokens: int) -> None:
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    cache = cached_tokens * server.ranks()[0]["kv_bytes_per_token"]
    peak = sum(map(peak_resident_bytes, server.pids()))
    print(
        f"{'peak memory ratio':22} {peak / (weights + cache):6.2f} ({peak / MIB:.0f} MiB in all "
        f"processes; weights {weights / MIB:.0f} MiB, cache {cache / MIB:.0f} MiB)"
    )


def report_idle_load(server: Server, seconds: float) -> None:
    pids = server.pids()
    time.sleep(1)
    before = processor_seconds(*pids)
    time.sleep(seconds)
    share = (processor_seconds(*pids) - before) / seconds
    print(f"{f'idle, {len(pids) - 1} ranks':22} {share:6.2%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--binary", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    folder = local_folder(options.model)
    chat = [{"role": "user", "content": QUESTION}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    prompt = tokenizer.encode(text, add_special_tokens=False)
    torch.set_num_threads(options.threads)
    print(f"{options.model}: {len(prompt)} tokens in, {options.tokens} out")

    with serve(options.binary, folder, "--device", "cpu", "--threads", options.threads) as server:
        engines: dict[str, Engine] = {
            "conclave": server.token_times,
            "transformers bfloat16": transformers_engine(folder, torch.bfloat16),
            "transformers float32": transformers_engine(folder, torch.float32),
        }
        compare_speed(engines, prompt, options.tokens, options.rounds)
        report_memory(server, folder, len(prompt) + options.tokens)
        report_idle_load(server, 10)
    with serve(options.binary, folder, "--device", "cpu", "--data-parallel-size", 2) as server:
        times = server.token_times(prompt, options.tokens)
        print(f"{'conclave, 2 ranks':22} {(len(times) - 1) / (times[-1] - times[0]):6.1f} tokens/s")
        report_idle_load(server, 10)


if __name__ == "__main__":
    main()
