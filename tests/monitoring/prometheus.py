"""A real Prometheus on loopback, with the shipped rules."""

import contextlib
import http.client
import json
import urllib.parse

import psutil

from tests.monitoring.shipped import RULES_FILE
from tests.serving.harness import PATIENCE_SECONDS, Program, has_ended, wait_until


def scrape_jobs(server, name, labels, key="none"):
    """Scrapes both of a server's paths. The experts' has a job name of its own."""
    address = f"{server.host}:{server.port}"
    of_experts = {**labels, "job": f"{name}-experts"}
    return [
        {"job_name": name, "static_configs": [{"targets": [address], "labels": labels}]},
        {
            "job_name": of_experts["job"],
            "static_configs": [{"targets": [address], "labels": of_experts}],
            "metrics_path": "/metrics/experts",
            "scrape_interval": "1s",
            "authorization": {"credentials": key},
        },
    ]


class Prometheus:
    def __init__(self, program):
        def listeners():
            assert not has_ended(program.process), program.log()
            sockets = program.process.net_connections()
            return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]

        (self._address,) = wait_until(listeners)
        wait_until(lambda: self._get("/-/ready")[0] == 200)

    def _get(self, path):
        connection = http.client.HTTPConnection(*self._address, timeout=PATIENCE_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def api(self, path, **parameters):
        status, text = self._get(f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        assert status == 200, f"{parameters}: {text}"
        return json.loads(text)["data"]

    def query(self, expression, **parameters):
        """Gives each series' labels and value."""
        result = self.api("query", query=expression, **parameters)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def label_values(self, selector, label):
        return self.api(f"label/{label}/values", **{"match[]": selector})

    def active_alerts(self):
        """The labels of those that are pending or firing."""
        return [alert["labels"] for alert in self.api("alerts")["alerts"]]


@contextlib.contextmanager
def running_prometheus(binary, folder, jobs):
    """Waits until every job has been scraped."""
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES_FILE)],
        "scrape_configs": jobs,
    }
    (folder / "config.json").write_text(json.dumps(config))
    flags = [f"--config.file={folder / 'config.json'}", f"--storage.tsdb.path={folder / 'data'}"]
    program = Program([binary, *flags, "--web.listen-address=127.0.0.1:0"], folder / "log")
    try:
        prometheus = Prometheus(program)
        wait_until(lambda: len(prometheus.query("up == 1")) == len(jobs))
        yield prometheus
    finally:
        program.kill()
        print(program.log())
