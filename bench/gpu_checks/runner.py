"""Runs a check within its time, and hands on each row as soon as it is known."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal

Verdict = Literal["ok", "FAIL", "slow", "skip"]


@dataclass(frozen=True)
class Row:
    name: str
    verdict: Verdict
    detail: str

    def __str__(self) -> str:
        cells = (" ".join(text.split()).replace("|", "\\|") for text in vars(self).values())
        return f"| {' | '.join(cells)} |"


@dataclass(frozen=True)
class Check:
    name: str
    seconds: float  # on a card
    rows: Callable[[], Iterator[Row]]
    if_late: Verdict = "FAIL"


def ok_if(passed: object) -> Verdict:
    return "ok" if passed else "FAIL"


def failure(name: str, error: Exception) -> Row:
    traceback.print_exception(error)
    return Row(name, "FAIL", f"{type(error).__name__}: {error}"[:200])


def _send_rows(check: Check, seconds: float, pipe: Connection) -> None:
    os.setpgid(0, 0)
    # For when the runner itself has been killed.
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.setitimer(signal.ITIMER_REAL, seconds + 1)
    try:
        for row in check.rows():
            pipe.send(row)
    except Exception as error:
        pipe.send(failure(check.name, error))
    pipe.send(None)


def run(check: Check, slowness: float = 1) -> Iterator[Row]:
    """The check has a process group of its own, so that nothing of it outlasts it on the card."""
    seconds = check.seconds * slowness
    deadline = time.monotonic() + seconds
    rows, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_send_rows, args=(check, seconds, sender)
    )
    child.start()
    sender.close()
    assert child.pid is not None
    os.setpgid(child.pid, child.pid)
    try:
        while rows.poll(max(deadline - time.monotonic(), 0)):
            if (row := rows.recv()) is None:
                return
            yield row
        yield Row(check.name, check.if_late, f"it did not end within {seconds:g} s")
    except EOFError:
        yield Row(check.name, "FAIL", "its process died")
    finally:
        # A server's workers die with it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join(1)
