"""What the log says of its own accord, and that a JSON log holds nothing else."""

import json
import re
import signal
from pathlib import Path

import pytest

from tests.checkpoint.mock_hub import NAME, MockHub
from tests.serving.harness import ANY_PORTS, Server
from tests.serving.manual_cluster import start_coordinator, start_worker

JSON = ("--log-format", "json")


def entries(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_service_begins_with_its_version_and_settings(conclave, model, monkeypatch):
    version = conclave.run("--version").stdout.split()[1]
    monkeypatch.setenv("VLLM_API_KEY", "hush-variable")
    monkeypatch.setenv("CONCLAVE_CLUSTER_TOKEN", "hush-token")
    coordinator, port = start_coordinator(conclave, model, "--max_num_seqs=7", ranks=1)
    worker = start_worker(conclave, port)
    secrets = ("--api-key", "hush-1", "hush-2", "--hf-token", "hush-hub")
    serve = conclave.start_serving(model, *secrets, "--served-model-name", "two\nlines", ranks=2)
    for program in (coordinator, serve):
        Server(program)

    for program, command, given, default in (
        (coordinator, "coordinator", "--max-num-seqs 7 .*--api-key .hidden.", "--block-size 16"),
        (worker, "worker", f"--coordinator 127.0.0.1:{port}", "--log-format text"),
        (serve, "serve", r"two\\x0alines", "--max-num-seqs 256"),
    ):
        first, second, *_ = program.log().splitlines()
        assert re.search(f"Conclave {version} runs {command} .*{given}", first)
        assert default in second
        assert "hush" not in program.log()
        assert program.log().count(f"Conclave {version}") == 1


def test_activity_is_logged_unless_that_is_turned_off(conclave, model):
    quiet = conclave.serve(model, "--disable-log-stats")
    server = conclave.serve(model)
    for each in (quiet, server):
        each.complete([5], max_tokens=30)
    found = server.program.wait_for_log(r"generation throughput: ([\d.]+) tokens/s.*Finished: 1 ")
    assert float(found[1]) > 0
    assert "throughput" not in quiet.program.log()


@pytest.mark.parametrize("crash", [signal.SIGABRT, signal.SIGSEGV], ids=["abort", "fault"])
def test_what_is_written_past_a_json_log_becomes_part_of_it(conclave, model, crash):
    server = conclave.serve(model, *JSON, "--uvicorn-log-level", "info")
    program, worker = server.program, server.ranks()[0]["pid"]
    # As a library would.
    Path(f"/proc/{worker}/fd/1").write_bytes(b"NCCL INFO a ring\n")
    Path(f"/proc/{worker}/fd/2").write_bytes(b'one "line"\n{"time":"\xff\n')
    program.wait_for_log("a ring")
    program.wait_for_log("\ufffd")
    Path(f"/proc/{program.process.pid}/fd/2").write_bytes(b"last words")
    program.process.send_signal(crash)
    assert program.exit_status() == -crash

    logged = {(each["message"], each["level"], each.get("rank")) for each in entries(program.log())}
    assert logged >= {
        ("NCCL INFO a ring", "info", 0),
        ('one "line"', "warning", 0),
        ('{"time":"\ufffd', "warning", 0),
        ("last words", "warning", None),
    }


def test_a_json_log_has_the_workers_lines_though_standard_output_is_closed(conclave, model):
    flags = (*ANY_PORTS, "--device", "cpu", "--threads", 1, *JSON)
    program = conclave.start("serve", model, *flags, prefix=("sh", "-c", 'exec "$@" >&-', "sh"))
    worker = Server(program).ranks()[0]["pid"]
    program.wait_for_log(f'"pid":{worker},.*of experts')


@pytest.mark.parametrize(
    "arguments",
    [
        ("serve", "model", "--no-such-flag", *JSON),
        ("coordinator", "model", "--log_format=json", "--port", "many"),
        ("worker", *JSON),
        ("serve", "--config", "flags.yaml"),
    ],
)
def test_a_usage_error_is_json_too(conclave, tmp_path, arguments):
    (tmp_path / "flags.yaml").write_text("log_format: json\nno-such-flag: 1\n")
    result = conclave.run(*arguments, cwd=tmp_path)
    (entry,) = entries(result.stderr)
    assert (result.returncode, entry["level"], result.stdout) == (2, "error", "")
    assert re.search("--(no-such-flag|port|coordinator)", entry["message"])


def test_the_progress_of_a_download_is_json_too(conclave, model, tmp_path, monkeypatch):
    hub = MockHub({file.name: file.read_bytes() for file in model.iterdir()})
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    try:
        program, _ = start_coordinator(conclave, NAME, *JSON)
    finally:
        hub.close()
    progress = [each for each in entries(program.log()) if "downloading 100%" in each["message"]]
    assert {each["level"] for each in progress} == {"info"}
