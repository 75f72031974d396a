"""llama.cpp as an engine, through its own llama-batched-bench, at its best for each quantity."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from server import held_log

from comparison.report import figures
from comparison.workloads import CHAT, CONTEXT, LONG, MIB, PROMPT, Quantity, Samples, Workload

# From a setting's name to its flags, or to a variable of the environment.
Settings = dict[str, str]

HUGE_PAGES, SMALL_PAGES = (f"GLIBC_TUNABLES=glibc.malloc.hugetlb={on}" for on in (1, 0))
ALTERNATIVES = {
    "attention": ["--flash-attn on", "--flash-attn off"],
    "batch": ["--ubatch-size 512", "--ubatch-size 256", "--ubatch-size 2048"],
    "weights": ["--load-mode none", "--load-mode mmap", "--load-mode mmap --no-repack"],
    "cache": ["--no-kv-unified", "--kv-unified"],
    # Conclave asks for huge pages, which some systems give only on request.
    "pages": [HUGE_PAGES, SMALL_PAGES],
}
FIRST_SETTINGS = {name: choices[0] for name, choices in ALTERNATIVES.items()}
# Flash attention keeps no scores, and weights that are read in are not also mapped.
LEANEST_SETTINGS = FIRST_SETTINGS | {"batch": "--ubatch-size 256", "pages": SMALL_PAGES}


def search(start: Settings, names: Sequence[str], merit: Callable[[Settings], float]) -> Settings:
    """Tries the alternatives of one setting at a time, and keeps the winner for the next."""
    best = start
    for name in names:
        best = max((best | {name: choice} for choice in ALTERNATIVES[name]), key=merit)
    return best


def as_flags(settings: Settings) -> str:
    return " ".join(settings.values())


@dataclass(frozen=True)
class LlamaCpp:
    bench: Path
    model: Path
    threads: int

    def __call__(self, workload: Workload, quantities: Set[Quantity]) -> Samples:
        best = {each: as_flags(self.best_settings(workload, each)) for each in quantities}
        # Memory does not vary from run to run, so its trial will do.
        timed = {flags for each, flags in best.items() if each != Quantity.MEMORY}
        runs = {flags: self._run(workload, flags) for flags in timed}
        return {
            each: (runs.get(flags) or self._trial(workload, flags))[each]
            for each, flags in best.items()
        }

    def best_settings(self, workload: Workload, quantity: Quantity) -> Settings:
        def merit(settings: Settings) -> float:
            return max(self._trial(workload, as_flags(settings))[quantity])

        if quantity == Quantity.MEMORY:
            return LEANEST_SETTINGS
        start, names = FIRST_SETTINGS, ["attention"]
        if quantity == Quantity.PREFILL:
            names.append("batch")
        if workload.streams > 1:
            names.append("cache")
        # Long trials take minutes, and how best to hold the weights does not depend on the context.
        if workload == LONG:
            winners = self.best_settings(PROMPT if quantity == Quantity.PREFILL else CHAT, quantity)
            start = start | {name: winners[name] for name in ("weights", "pages")}
        else:
            names += ["weights", "pages"]
        return search(start, names, merit)

    @property
    def trials_file(self) -> Path:
        """Every trial is kept, so a later search runs nothing."""
        return self.bench.with_name(f"trials-{self.model.stem}-{self.threads}-threads.json")

    def _trial(self, workload: Workload, flags: str) -> Samples:
        trials = json.loads(self.trials_file.read_text()) if self.trials_file.exists() else {}
        key = f"{workload.streams} x ({workload.prompt} + {workload.steps}) {flags}"
        if key not in trials:
            trials[key] = self._run(workload, flags)
            print(f"trying llama.cpp at {key}: {figures(trials[key])}", file=sys.stderr)
            self.trials_file.write_text(json.dumps(trials, indent=2))
        return {Quantity(name): samples for name, samples in trials[key].items()}

    def _run(self, workload: Workload, flags: str) -> Samples:
        variables = [word for word in flags.split() if "=" in word]
        runs = workload.warm_ups + workload.repeats
        command = ["env", *variables, self.bench, "--model", self.model, "--output-format", "jsonl"]
        command += [word for word in flags.split() if word not in variables]
        command += ["--threads", self.threads, "--threads-batch", self.threads]
        command += ["--ctx-size", CONTEXT, "--cache-type-k", "f16", "--cache-type-v", "f16"]
        command += ["-npp", ",".join([str(workload.prompt)] * runs)]
        # With no step, it prints a speed of NaN, which is not JSON.
        command += ["-ntg", max(1, workload.steps), "-npl", workload.streams]
        with (
            held_log() as log,
            subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log) as bench,
        ):
            results = [json.loads(line) for line in bench.stdout or () if line.startswith(b"{")]
            _, status, usage = os.wait4(bench.pid, 0)
            if status != 0 or len(results) != runs:
                raise RuntimeError(f"llama.cpp failed at the {workload.name} workload with {flags}")
        del results[: workload.warm_ups]
        return {
            Quantity.PREFILL: [result["speed_pp"] for result in results],
            Quantity.DECODE: [result["speed_tg"] for result in results],
            Quantity.MEMORY: [usage.ru_maxrss * 1024 / MIB],
        }
