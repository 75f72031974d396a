"""How scripts/gpu-check runs and reports its checks."""

import math
import subprocess
import time

import gpu_check
import psutil
import pytest
from gpu_checks.parity import Errors, judge
from gpu_checks.runner import Check, Row, run

from tests.serving.harness import has_ended, wait_until

# pytest has threads by now, but the checks here use none of them.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_each_part_ends_within_ten_minutes(tmp_path):
    parts = gpu_check.all_parts(tmp_path / "times")
    assert list(parts) == ["correctness", "families", "recovery", "speed"]
    for checks in parts.values():
        assert sum(check.seconds + 1 for check in checks) <= 580


def test_a_check_that_hangs_keeps_its_rows_and_loses_its_processes():
    def rows():
        yield Row("started", "ok", str(subprocess.Popen(["sleep", "60"]).pid))
        time.sleep(60)

    results = run(Check("stuck", 2, rows))
    program = psutil.Process(int(next(results).detail))
    assert list(results) == [Row("stuck", "FAIL", "it did not end within 2 s")]
    wait_until(lambda: has_ended(program))


def test_rows_are_saved_as_they_come_and_only_a_failure_fails(tmp_path):
    saved = tmp_path / "rows.md"

    def slow():
        yield Row("first", "slow", "a | b\nc")

    def reads_the_file():
        yield Row("second", "ok", str("| first | slow | a \\| b c |" in saved.read_text()))

    def raises():
        raise OSError("no card")

    assert gpu_check.run_part("a", [Check("", 60, slow), Check("", 60, reads_the_file)], saved)
    assert not gpu_check.run_part("b", [Check("third", 60, raises), Check("", 60, slow)], saved)
    assert "| second | ok | True |" in saved.read_text()
    assert "| third | FAIL | OSError: no card |\n| first |" in saved.read_text()


@pytest.mark.parametrize(
    ("scored", "decoded", "passes"),
    [
        ([0.01] * 280 + [3] * 3, [0.01] * 9 + [3] * 3, True),
        ([0.01] * 279 + [3] * 4, [0.01] * 12, False),
        ([0.01] * 280, [0.01] * 8 + [3] * 4, False),
        ([0.06] * 280, [0.01] * 12, False),
        ([0.01] * 280 + [math.nan], [0.01] * 12, False),
        ([0.01] * 280, [], False),
    ],
)
def test_parity_forgives_only_a_few_tokens_of_each_stretch(scored, decoded, passes):
    assert judge([Errors(scored, decoded)]).passed == passes
