"""The pods of values-cpu.yaml, taken from the API server and run as local processes."""

import contextlib
import json
import os
import shutil
import subprocess
from itertools import islice

import pytest

from tests.checkpoint.mock_hub import NAME, MockHub
from tests.deployment.control_plane import Namespace, make_certificate
from tests.deployment.local_node import PROBES, LocalNode, call_on
from tests.serving.harness import (
    CHAT,
    PATIENCE_SECONDS,
    Server,
    has_ended,
    streamed_tokens,
    wait_until,
)

# What YAML, Helm, Kubernetes or a shell might take for its own.
AWKWARD = "$(POD_IP) $$ $HOME {{ .Values }} #: 'a' \"b\" \\n é"
KEY = "k$(HOME)'\"#"
HUB = "http://hub.invalid"


class Client(Server):
    """Reaches the coordinator through its Service."""

    def __init__(self, node, key=None):
        self.dial = node.gateway.dial
        self.host, port = node.resolve("conclave", 8000).split(":")
        self.port = int(port)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def send(self, path, body=None, headers=None):
        return super().send(path, body, self.headers if headers is None else headers)


@pytest.fixture
def node(control_plane, build_folder):
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "nsenter", "setpriv", "unshare"))):
        pytest.skip("network namespaces need root, iproute2 and util-linux")
    with contextlib.ExitStack() as stack:
        yield LocalNode(
            stack, Namespace(control_plane, standard="privileged"), build_folder / "conclave"
        )


@pytest.fixture
def on_a_volume(node, model):
    """The values for a model in a folder that the pods' user can only read."""
    folder = shutil.copytree(model, node.folder / "volume" / "tiny")
    for path in (folder, *folder.iterdir()):
        path.chmod(0o555)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 17}))
    return {"name": "/models/tiny", "volume": {"hostPath": {"path": str(folder.parent)}}}


def deploy(node, values):
    node.namespace.install(values, "values-cpu.yaml")
    (coordinator,) = map(node.admit, node.namespace.wait_for_pods("coordinator"))
    return coordinator, [node.admit(pod) for pod in node.namespace.wait_for_pods("worker", 2)]


def wait_until_ready(*pods):
    def is_ready(pod):
        assert not has_ended(pod.program.process)
        return pod.passing_probes() == set(PROBES)

    wait_until(lambda: all(map(is_ready, pods)))


def run_helm_test(node):
    """Gives the exit status of `helm test`, and the output of its pod."""
    namespace = node.namespace
    command = namespace.helm("test", namespace.release, f"--timeout={PATIENCE_SECONDS}s")
    with subprocess.Popen(command) as helm:
        (found,) = namespace.wait_for_pods("test")
        pod = node.admit(found)
        pod.start()
        namespace.report(found, phase="Failed" if pod.program.exit_status() else "Succeeded")
    return helm.returncode, pod.program.log()


def create_tls_secrets(node):
    folder = node.folder
    make_certificate(folder / "ca", "authority", "DNS:authority")
    for role, name in (("coordinator", "conclave-control"), ("worker", "worker")):
        make_certificate(folder / role, name, f"DNS:{name}", issuer=folder / "ca")
        files = {"tls.crt": f"{role}.crt", "tls.key": f"{role}.key", "ca.crt": "ca.crt"}
        contents = {key: (folder / file).read_text() for key, file in files.items()}
        node.namespace.create_secret(role, contents)
    return {"coordinatorSecret": "coordinator", "workerSecret": "worker"}


def test_serves_from_a_volume_and_outlives_a_worker_and_then_the_coordinator(node, on_a_volume):
    values = {"model": on_a_volume, "flags": {"max-model-len": 65536}}
    coordinator, (survivor, victim) = deploy(node, values)
    survivor.start()
    wait_until(lambda: survivor.passes("liveness"))
    assert survivor.passing_probes() == {"liveness"}
    coordinator.start()
    wait_until(lambda: coordinator.passes("startup"))
    assert coordinator.passing_probes() == {"startup", "liveness"}
    assert node.resolve("conclave", 8000) is None
    victim.start()
    wait_until_ready(coordinator, survivor, victim)

    client = Client(node)
    prompts, length = ("a", "b"), 50
    expected = [client.complete(prompt, max_tokens=length)["token_ids"] for prompt in prompts]
    ranks = survivor.program.process.children()
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(contextlib.closing(client.stream(prompt, max_tokens=60000)))
            for prompt in prompts
        ]
        assert [streamed_tokens(islice(stream, length))[:length] for stream in streams] == expected
        wait_until(lambda: [rank["running_requests"] for rank in client.ranks()] == [1, 1])
        victim.kill()
        wait_until(lambda: sorted(rank["running_requests"] for rank in client.ranks()) == [0, 2])
    wait_until_ready(coordinator, survivor)
    assert [
        client.complete(prompt, max_tokens=length)["token_ids"] for prompt in prompts
    ] == expected

    victim.restart()
    wait_until_ready(victim, survivor, coordinator)
    coordinator.program.process.terminate()
    assert coordinator.program.exit_status() == 0
    wait_until(lambda: survivor.passing_probes() == {"startup", "liveness"})
    coordinator.restart()
    wait_until_ready(coordinator, survivor, victim)
    assert client.complete(prompts[0], max_tokens=length)["token_ids"] == expected[0]
    assert survivor.program.process.children() == ranks

    victim.program.process.terminate()
    assert victim.program.exit_status() == 0
    assert client.complete(prompts[1], max_tokens=length)["token_ids"] == expected[1]
    assert all(json.loads(line)["message"] for line in survivor.program.log().splitlines())


def test_serves_from_the_hub_with_every_secret_and_passes_helm_test(node, model):
    node.namespace.create_secret("mine", {"cluster": "s3cret", "hub": "hf_token"})
    template = "{{ messages[-1].content }} $(HOME)\n  ---\n"
    values = {
        "model": {"name": NAME, "servedNames": [AWKWARD, "--port"]},
        "flags": {"max-model-len": "auto", "kv-cache-tokens": 1 << 20, "chat-template": template},
        "env": {"HF_ENDPOINT": HUB, "NOTE": AWKWARD},
        "apiKey": {"value": KEY},
        "clusterToken": {"existingSecret": "mine", "key": "cluster"},
        "huggingFaceToken": {"existingSecret": "mine", "key": "hub"},
        "controlTls": create_tls_secrets(node),
        "service": {"grpcPort": 9000},
        "workers": {"ranksPerPod": 2, "extraArgs": ["--threads", "1"]},
        "test": {"question": AWKWARD},
    }
    coordinator, workers = deploy(node, values)
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    hubs = []
    for pod in (coordinator, *workers):
        hubs.append(call_on(pod.host, lambda: MockHub(files)))
        node.stack.callback(hubs[-1].close)
        pod.addresses[HUB] = hubs[-1].url
        pod.start()
    wait_until_ready(coordinator, *workers)

    for pod, hub in zip((coordinator, *workers), hubs, strict=True):
        assert hub.requests[0].headers["Authorization"] == "Bearer hf_token"
        assert list(pod.volumes["models"].rglob("model.safetensors"))
        assert pod.program.process.environ()["NOTE"] == AWKWARD
        assert pod.program.process.uids().effective != 0
    assert f"--chat-template={template}" in coordinator.program.process.cmdline()
    client = Client(node, KEY)
    assert client.request("/v1/models", headers={})[0] == 401
    assert [entry["id"] for entry in client.json("/v1/models")["data"]] == [AWKWARD, "--port"]
    assert [rank["state"] for rank in client.ranks()] == ["ready"] * 4
    assert client.request("/metrics", headers={})[0] == client.request("/metrics/experts")[0] == 200

    messages = [{"role": "user", "content": AWKWARD}]
    reply = client.json(CHAT, {"messages": messages, "temperature": 0, "max_tokens": 32})
    status, output = run_helm_test(node)
    assert status == 0
    assert output.strip()
    assert client.metric("prompt_tokens_total") == 2 * reply["usage"]["prompt_tokens"]


def test_passes_helm_test_with_no_grpc_port(node, on_a_volume):
    flags = {"disable-grpc": True, "chat-template": "{{ messages[-1].content }}"}
    values = {"model": on_a_volume, "flags": flags, "apiKey": {"value": KEY}}
    coordinator, workers = deploy(node, values | {"test": {"question": AWKWARD}})
    for pod in (coordinator, *workers):
        pod.start()
    wait_until_ready(coordinator, *workers)
    status, output = run_helm_test(node)
    assert status == 0
    assert json.loads(output)["usage"]["completion_tokens"] > 0


def test_the_check_keeps_a_broken_checkpoint_from_starting(node, on_a_volume):
    os.truncate(node.folder / "volume/tiny/model.safetensors", 20000)
    coordinator, _ = deploy(node, {"model": on_a_volume})
    check = coordinator.initialize()
    assert check.exit_status() == 1
    assert "model.safetensors" in check.log()
