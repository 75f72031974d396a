"""What can be tried of the Dockerfiles and the Compose files without a container engine."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deployment.control_plane import CHART, ROOT
from tests.serving.harness import ANY_PORTS, Launcher, Server

DEPLOY = ROOT / "deploy"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


SERVICES = read_yaml(DEPLOY / "compose.yaml")["services"]
CONCLAVE = {
    "cpu": SERVICES["conclave"],
    "cuda": read_yaml(DEPLOY / "compose.cuda.yaml")["services"]["conclave"],
}


def command_of(device, **variables):
    def value(match):
        return str(variables.get(match[1], match[2]))

    return [re.sub(r"\$\{(\w+):-(.*?)\}", value, word) for word in CONCLAVE[device]["command"]]


def mounted_files(service):
    """By their paths in the container."""
    mounts = (mount.split(":") for mount in SERVICES[service]["volumes"])
    return {inside: DEPLOY / source for source, inside, *_ in mounts if source.startswith(".")}


@pytest.mark.parametrize("device", CONCLAVE)
def test_the_image_is_the_one_that_the_chart_expects(device):
    version, values = (
        read_yaml(CHART / "Chart.yaml")["appVersion"],
        read_yaml(CHART / "values.yaml"),
    )
    assert CONCLAVE[device]["image"] == f"{values['image']['repository']}:{version}-{device}"
    dockerfile = (ROOT / CONCLAVE[device]["build"]["dockerfile"]).read_text()
    assert "\nUSER {runAsUser}:{runAsGroup}\n".format(**values["podSecurityContext"]) in dockerfile


@pytest.mark.parametrize(("device", "cuda"), [("cpu", "OFF"), ("cuda", "ON")])
def test_the_image_holds_the_whole_tarball_for_its_device_and_names_the_licence(device, cuda):
    *_, build, image = (DEPLOY / f"Dockerfile.{device}").read_text().split("\nFROM ")
    assert f"\nRUN CONCLAVE_CUDA={cuda} scripts/package " in build
    assert "\nCOPY --from=build /opt/conclave /opt/conclave\n" in image
    assert "\nLABEL org.opencontainers.image.licenses=Apache-2.0\n" in image
    ignored = (ROOT / ".dockerignore").read_text().splitlines()
    assert not any(Path("LICENSE").match(pattern) for pattern in ignored if pattern)


def test_the_command_serves_and_passes_its_health_check(build_folder, model, tmp_path):
    with contextlib.closing(Launcher(build_folder / "conclave", tmp_path)) as conclave:
        here = ("--host", "127.0.0.1", *ANY_PORTS, "--device", "cpu")
        server = Server(conclave.start(*command_of("cpu", MODEL=model), *here))
        assert len(server.ranks()) == 2
        assert len(server.complete("a")["token_ids"]) == 16
        _, _, *health_check = CONCLAVE["cpu"]["healthcheck"]["test"]
        assert conclave.run(*health_check, "--server", server.grpc_address).returncode == 0

        _, *gpu_flags = command_of("cuda", MODEL=model)
        assert conclave.run("check", *gpu_flags).returncode == 0


@pytest.mark.skipif(
    not all(map(shutil.which, ("prometheus", "promtool"))), reason="Prometheus is not on PATH"
)
@pytest.mark.parametrize("variables", [{}, {"CONCLAVE_API_KEY": "a$b'%s\\n"}])
def test_prometheus_is_given_the_key_and_accepts_its_files(tmp_path, variables):
    def localized(text):
        return text.replace("/tmp/", f"{tmp_path}/").replace("$$", "$")

    service = SERVICES["prometheus"]
    assert "CONCLAVE_API_KEY" in service["environment"]
    start = [*map(localized, service["entrypoint"]), "--version"]
    subprocess.run(start, env={"PATH": os.environ["PATH"], **variables}, check=True)
    for inside, source in mounted_files("prometheus").items():
        (tmp_path / Path(inside).name).write_text(localized(source.read_text()))
    _, experts = read_yaml(tmp_path / "prometheus.yml")["scrape_configs"]
    sent = Path(experts["authorization"]["credentials_file"]).read_text()
    assert sent == variables.get("CONCLAVE_API_KEY", "none")

    command = ["promtool", "check", "config", tmp_path / "prometheus.yml"]
    assert re.search(r"SUCCESS: [1-9]\d* rules found", subprocess.check_output(command, text=True))


def test_grafana_is_pointed_at_prometheus_and_the_dashboard():
    files = mounted_files("grafana")
    provisioned = "/etc/grafana/provisioning/{}/conclave.yaml"
    (source,) = read_yaml(files[provisioned.format("datasources")])["datasources"]
    service, port = source["url"].removeprefix("http://").split(":")
    assert SERVICES[service]["ports"][0].endswith(f":{port}")
    (provider,) = read_yaml(files[provisioned.format("dashboards")])["providers"]
    dashboard = files[f"{provider['options']['path']}/conclave.json"]
    assert dashboard.samefile(CHART / "files/dashboard.json")
