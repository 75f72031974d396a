"""What a worker's probes and the logs say."""

import datetime
import http.client
import json
import re

import psutil
import pytest

from tests.serving.harness import COMPLETIONS, Server, completion, has_ended, wait_until
from tests.serving.manual_cluster import start_coordinator, start_worker, wait_for_states


def probes_of(worker):
    """Gives the statuses of /live, /started and /health."""
    port = int(worker.wait_for_log(r"probes on 127.0.0.1:(\d+)\n")[1])

    def status(path):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request("GET", path)
            return connection.getresponse().status
        finally:
            connection.close()

    return lambda: [status(path) for path in ("/live", "/started", "/health")]


@pytest.mark.parametrize("flags", [(), ("--local-ranks", 2)], ids=["alone", "supervising"])
def test_a_workers_probes_follow_its_life(conclave, model, flags):
    program, port = start_coordinator(conclave, model, ranks=3 if flags else 2)
    program.process.suspend()
    worker = start_worker(conclave, port, "--health-port", 0, *flags)
    probe = probes_of(worker)
    assert probe() == [200, 503, 503]
    program.process.resume()
    wait_until(lambda: probe() == [200, 200, 503])
    start_worker(conclave, port)
    wait_until(lambda: probe() == [200, 200, 200])
    program.kill()
    wait_until(lambda: probe() == [200, 200, 503])
    worker.process.terminate()
    assert worker.exit_status() == 0


@pytest.mark.full
def test_a_supervisor_replaces_a_frozen_rank(conclave, model):
    program, port = start_coordinator(conclave, model)
    supervisor = start_worker(conclave, port, "--health-port", 0, "--local-ranks", 2)
    server, probe = Server(program), probes_of(supervisor)
    frozen, other = supervisor.process.children()
    frozen.suspend()
    wait_until(lambda: probe() == [200, 200, 503])
    wait_until(lambda: has_ended(frozen))
    wait_for_states(server, "ready", "ready")
    assert not has_ended(other)


def test_json_logs_carry_the_rank_and_the_request(conclave, model):
    name, prompt = 'a "name"\nwith a break', "a private prompt"
    flags = ("--log-format", "json", "--enable-log-requests", "--served-model-name", name)
    server = Server(conclave.start_serving(model, *flags, ranks=2))
    finished = server.json(COMPLETIONS, completion(prompt))["id"]
    events = server.stream(prompt, max_tokens=100_000)
    resumed = next(events)["id"]
    (victim,) = (rank for rank in server.ranks() if rank["running_requests"])
    psutil.Process(victim["pid"]).kill()
    server.program.wait_for_log("resumes on")
    events.close()
    server.program.wait_for_log("was cancelled")

    log = server.program.log()
    lines = [json.loads(line) for line in log.splitlines()]
    assert prompt not in log
    for line in lines:
        assert datetime.datetime.fromisoformat(line["time"]).tzinfo == datetime.UTC

    def first(pattern):
        return next(line for line in lines if re.search(pattern, line["message"]))

    assert first("finished")["request_id"] == finished
    assert first("resumes on")["request_id"] == resumed
    assert (first("was lost")["rank"], first("was lost")["level"]) == (victim["rank"], "warning")
    assert {line["rank"] for line in lines if line["pid"] == victim["pid"]} == {victim["rank"]}


def test_the_last_error_is_json_too(conclave):
    result = conclave.run("serve", "/nowhere", "--log-format", "json")
    levels = [json.loads(line)["level"] for line in result.stderr.splitlines()]
    assert (result.returncode, levels) == (1, ["info", "info", "error"])
