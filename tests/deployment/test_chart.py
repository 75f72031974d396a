"""The chart, installed into a real API server whose controllers create its pods."""

import json
import re
import subprocess
import tarfile

import pytest
import yaml

from tests.deployment.control_plane import CHART, ROOT, ApiError, Namespace
from tests.serving.harness import wait_until

MONITORING = {name: {"enabled": True} for name in ("serviceMonitor", "rules", "dashboard")}
# Pods, and the ranks in each.
LAYOUTS = {
    "values.yaml": (1, 1),
    "values-cpu.yaml": (2, 1),
    "values-deepseek-v3.yaml": (2, 8),
    "values-deepseek-v4-flash.yaml": (1, 8),
    "values-deepseek-v4.1-flash.yaml": (1, 8),
    "values-qwen3-coder-awq.yaml": (1, 1),
}


def container(pod):
    (only,) = pod["spec"]["containers"]
    return only


def variables(pod):
    return {entry["name"]: entry.get("value") for entry in container(pod)["env"]}


def identities(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def mark_ready(namespace, pods):
    for pod in pods:
        namespace.report(pod, phase="Running", conditions=[{"type": "Ready", "status": "True"}])


def test_passes_helm_lint_and_is_packaged_with_the_licence(control_plane, tmp_path):
    subprocess.run(control_plane.helm("lint", "--strict", CHART), check=True)
    subprocess.run(control_plane.helm("package", CHART, "--destination", tmp_path), check=True)
    (package,) = tmp_path.glob("*.tgz")
    with tarfile.open(package) as files:
        assert files.extractfile("conclave/LICENSE").read() == (ROOT / "LICENSE").read_bytes()


@pytest.mark.parametrize("file", sorted(path.name for path in CHART.glob("values*.yaml")))
def test_each_values_file_gives_its_pods(namespace, file):
    pods, ranks = LAYOUTS[file]
    namespace.install({}, file)
    (coordinator,) = namespace.wait_for_pods("coordinator")
    command, *flags = container(coordinator)["args"]
    assert command == "coordinator"
    assert f"--data-parallel-size={pods * ranks}" in flags
    (check,) = coordinator["spec"]["initContainers"]
    assert [word for word in check["args"] if not word.startswith("--gpu=")] == ["check", *flags]
    assert "limits" not in container(coordinator)["resources"]

    # No pod is ready here, so these are created only if none waits for another.
    for worker in namespace.wait_for_pods("worker", pods):
        assert f"--local-ranks={ranks}" in container(worker)["args"]
        gpus = container(worker)["resources"]["limits"].get("nvidia.com/gpu")
        assert gpus == (None if "cpu" in file else str(ranks))
        claims = {claim["metadata"]["name"] for claim in namespace.list("persistentvolumeclaims")}
        sources = (volume.get("persistentVolumeClaim") for volume in worker["spec"]["volumes"])
        assert {source["claimName"] for source in sources if source} == claims


def test_only_workers_mount_the_disk_tiers_volume(namespace):
    source = {"emptyDir": {"sizeLimit": "3Gi"}}
    flags = {"kv-offloading-size": 0.5, "kv-offloading-dir": "/cache"}
    namespace.install({"flags": flags, "workers": {"cacheVolume": source}})
    (coordinator,) = namespace.wait_for_pods("coordinator")
    expected = {f"--{name}={value}" for name, value in flags.items()}
    assert expected <= set(container(coordinator)["args"])
    assert "cache" not in {volume["name"] for volume in coordinator["spec"]["volumes"]}
    (worker,) = namespace.wait_for_pods("worker")
    assert {"name": "cache", **source} in worker["spec"]["volumes"]
    assert {"name": "cache", "mountPath": "/cache"} in container(worker)["volumeMounts"]


@pytest.mark.parametrize("size", [1, 2])
def test_a_leader_worker_set_takes_the_place_of_the_stateful_set(namespace, size):
    groups = {"size": size, "exclusiveTopology": "topology.kubernetes.io/zone"}
    values = {"workers": {"kind": "LeaderWorkerSet", "leaderWorkerSet": groups}}
    namespace.install(values, "values-deepseek-v3.yaml")
    assert namespace.list("statefulsets") == []
    (spec,) = (found["spec"] for found in namespace.list("leaderworkersets"))
    group = spec["leaderWorkerTemplate"]
    assert (spec["replicas"], group["size"]) == (2 // size, size)
    assert (spec["startupPolicy"], group["restartPolicy"]) == ("LeaderCreated", "None")

    # Its controller is not here, and would do this.
    template = group["workerTemplate"]
    pod = namespace.create("pods", {**template, "metadata": {**template["metadata"], "name": "a"}})
    assert container(pod)["resources"]["limits"] == {"nvidia.com/gpu": "8", "rdma/ib": "1"}
    assert identities(namespace.pods("worker")) == identities([pod])


@pytest.mark.full
def test_rdma_on_the_host_network_with_locked_memory(control_plane):
    namespace = Namespace(control_plane, standard="privileged")
    workers = {"hostNetwork": True, "rdma": {"count": 4, "lockMemoryAsRoot": True}}
    workers |= {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
    values = {"workers": workers, "networkPolicy": {"enabled": False}}
    namespace.install(values, "values-deepseek-v3.yaml")
    worker, _ = namespace.wait_for_pods("worker", 2)
    assert container(worker)["resources"]["limits"]["rdma/ib"] == "4"
    assert variables(worker).items() >= {("NCCL_NET", "IB"), ("NCCL_SOCKET_IFNAME", "eth0")}
    assert worker["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert workers["tolerations"][0] in worker["spec"]["tolerations"]
    context = container(worker)["securityContext"]
    assert context["runAsUser"] == 0
    assert context["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    (coordinator,) = namespace.wait_for_pods("coordinator")
    assert "runAsUser" not in container(coordinator)["securityContext"]


@pytest.mark.full
def test_an_upgrade_of_the_coordinator_keeps_the_token_and_the_workers(namespace):
    namespace.install({}, "values-cpu.yaml")
    token = namespace.secret("conclave")["clusterToken"]
    workers, coordinator = (
        identities(namespace.wait_for_pods(*pods)) for pods in (("worker", 2), ("coordinator", 1))
    )
    namespace.install({"apiKey": {"value": "a"}, "flags": {"max-num-seqs": 2}}, "values-cpu.yaml")
    wait_until(lambda: identities(namespace.pods("coordinator")) - coordinator)
    assert namespace.secret("conclave") == {"clusterToken": token, "apiKey": "a"}
    assert len(token) >= 32
    assert identities(namespace.pods("worker")) == workers


@pytest.mark.full
@pytest.mark.parametrize(
    ("update", "change"),
    [
        ("Recreate", {"workers": {"resources": {"limits": {"memory": "9Gi"}}}}),
        ("RollingUpdate", {"image": {"tag": "next"}}),
        ("RollingUpdate", {"model": {"name": "another/model"}}),
    ],
)
def test_workers_are_replaced_without_waiting_for_one_to_be_ready(namespace, update, change):
    namespace.install({"workers": {"update": update}}, "values-cpu.yaml")
    old = identities(namespace.wait_for_pods("worker", 2))
    namespace.install({"workers": {"update": update}} | change, "values-cpu.yaml")
    wait_until(lambda: not identities(namespace.pods("worker")) & old)
    assert not identities(namespace.wait_for_pods("worker", 2)) & old


@pytest.mark.full
def test_a_rolling_update_replaces_one_pod_at_a_time(namespace):
    values = {"workers": {"update": "RollingUpdate"}}
    namespace.install(values, "values-cpu.yaml")
    old = namespace.wait_for_pods("worker", 2)
    mark_ready(namespace, old)
    namespace.install(values | {"env": {"CHANGED": 1}}, "values-cpu.yaml")

    def changed():
        return [pod for pod in namespace.pods("worker") if "CHANGED" in variables(pod)]

    (new,) = wait_until(changed)
    assert len(identities(namespace.pods("worker")) & identities(old)) == 1
    mark_ready(namespace, [new])
    wait_until(lambda: len(changed()) == 2)


@pytest.mark.full
def test_the_budget_lets_one_worker_go_and_never_holds_an_unready_one(namespace):
    values = {"workers": {"pods": 3}, "disruptionBudget": {"protectCoordinator": True}}
    namespace.install(values, "values-cpu.yaml")
    workers = namespace.wait_for_pods("worker", 3)
    coordinators = namespace.wait_for_pods("coordinator")
    mark_ready(namespace, workers + coordinators)

    def evict(pod):
        metadata = {"name": pod["metadata"]["name"]}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
        namespace.request("POST", "pods", f"/{metadata['name']}/eviction", eviction)

    def healthy_counts():
        budgets = namespace.list("poddisruptionbudgets")
        return [budget["status"]["currentHealthy"] for budget in budgets]

    wait_until(lambda: healthy_counts() == [1, 3])
    evict(workers[0])
    for pod in (workers[1], *coordinators):
        with pytest.raises(ApiError, match="disruption budget"):
            evict(pod)
    namespace.report(workers[1], conditions=[{"type": "Ready", "status": "False"}])
    evict(workers[1])


def test_the_pods_outlast_a_drain_and_stay_ready_through_a_recovery(namespace):
    flags = {"drain-timeout-seconds": 600, "recovery-timeout-seconds": 301}
    namespace.install({"flags": flags})
    pods = [*namespace.wait_for_pods("coordinator"), *namespace.wait_for_pods("worker")]
    assert [pod["spec"]["terminationGracePeriodSeconds"] for pod in pods] == [610, 610]
    probe = container(pods[0])["readinessProbe"]
    assert 301 <= (probe["failureThreshold"] - 1) * probe["periodSeconds"] < 310


def test_only_workers_reach_the_control_port_and_each_other(namespace):
    gateway = {"namespaceSelector": {"matchLabels": {"team": "gateway"}}}
    namespace.install({"networkPolicy": {"clients": [gateway]}}, "values-cpu.yaml")
    workers = identities(namespace.wait_for_pods("worker", 2))
    (coordinator,) = namespace.wait_for_pods("coordinator")
    ports = {port["name"]: port["containerPort"] for port in container(coordinator)["ports"]}

    def selected(holder):
        return identities(namespace.list("pods", holder["podSelector"]["matchLabels"]))

    front, back = (policy["spec"] for policy in namespace.list("networkpolicies"))
    assert (selected(front), selected(back)) == (identities([coordinator]), workers)
    control, clients = front["ingress"]
    assert [port["port"] for port in control["ports"]] == [ports["control"]]
    assert [port["port"] for port in clients["ports"]] == [ports["http"], ports["grpc"]]
    assert gateway in clients["from"]
    for rule in (control, *back["ingress"]):
        assert [selected(peer) for peer in rule["from"]] == [workers]


def test_monitoring_carries_the_rules_and_the_dashboard_unchanged(namespace):
    namespace.install({"monitoring": MONITORING})
    rules = yaml.safe_load((CHART / "files/rules.yaml").read_text())
    assert namespace.get("prometheusrules", "conclave")["spec"] == rules
    (dashboard,) = namespace.list("configmaps", {"grafana_dashboard": "1"})
    assert dashboard["data"] == {"conclave.json": (CHART / "files/dashboard.json").read_text()}

    monitor = namespace.get("servicemonitors", "conclave")["spec"]
    (service,) = namespace.list("services", monitor["selector"]["matchLabels"])
    assert "http" in [port["name"] for port in service["spec"]["ports"]]
    scrapes = [(end["port"], end["path"], end["interval"]) for end in monitor["endpoints"]]
    assert scrapes == [("http", "/metrics", "15s"), ("http", "/metrics/experts", "60s")]
    assert not any("authorization" in end for end in monitor["endpoints"])


@pytest.mark.parametrize("key", [{"value": "secret"}, {"existingSecret": "mine", "key": "k"}])
def test_the_experts_are_scraped_with_the_key(namespace, key):
    namespace.create_secret("mine", {"k": "secret"})
    namespace.install({"monitoring": MONITORING, "apiKey": key})
    _, experts = namespace.get("servicemonitors", "conclave")["spec"]["endpoints"]
    credentials = experts["authorization"]["credentials"]
    assert namespace.secret(credentials["name"])[credentials["key"]] == "secret"


def rendered_pods(control_plane, values):
    command = control_plane.helm("template", CHART, "--values=-")
    text = subprocess.check_output(command, input=yaml.safe_dump(values), text=True)
    workloads = (each for each in yaml.safe_load_all(text) if "template" in each.get("spec", {}))
    coordinator, worker = (each["spec"]["template"] for each in workloads)
    return coordinator, worker


def test_a_folders_volume_is_read_only_at_every_source_that_can_be(control_plane):
    schemas = json.loads(control_plane.request("GET", "/openapi/v3/api/v1"))["components"][
        "schemas"
    ]
    sources = schemas["io.k8s.api.core.v1.Volume"]["properties"]
    assert {"csi", "hostPath", "nfs", "persistentVolumeClaim"} < sources.keys()
    for kind in sources.keys() - {"name"}:
        fields = schemas[sources[kind]["allOf"][0]["$ref"].split("/")[-1]]["properties"]
        expected = {"a": "b", "readOnly": True} if "readOnly" in fields else {"a": "b"}
        model = {"name": "/models/a", "volume": {kind: {"a": "b"}}}
        for pod in rendered_pods(control_plane, {"model": model}):
            assert pod["spec"]["volumes"][0] == {"name": "models", kind: expected}

    volume = {"persistentVolumeClaim": {"claimName": "downloads"}}
    for pod in rendered_pods(control_plane, {"model": {"volume": volume}}):
        assert pod["spec"]["volumes"][0] == {"name": "models", **volume}


@pytest.mark.parametrize(
    ("model", "request_size", "reserve"),
    [
        ({}, "4Gi", "15"),
        ({"downloadSize": "70Gi", "volume": {"emptyDir": {}}}, "70Gi", "15"),
        ({"volume": {"emptyDir": {"medium": "Memory"}}}, None, None),
        ({"claim": {"size": "9Gi"}}, None, None),
    ],
)
def test_a_download_to_the_node_asks_for_room(control_plane, model, request_size, reserve):
    for pod in rendered_pods(control_plane, {"model": model}):
        requests = container(pod)["resources"].get("requests", {})
        assert requests.get("ephemeral-storage") == request_size
        assert variables(pod).get("CONCLAVE_DISK_RESERVE_PERCENT") == reserve


def test_the_grpc_port_can_be_turned_off(control_plane):
    command = control_plane.helm("template", CHART, "--set=flags.disable-grpc=true")
    text = subprocess.check_output(command, text=True)
    assert set(re.findall(r"[\w-]*grpc[\w-]*|50051", text)) == {"--disable-grpc"}


@pytest.mark.full
@pytest.mark.parametrize("release", ["123", "a.b-" + "c" * 49])
def test_any_release_name_gives_valid_pods(control_plane, release):
    namespace = Namespace(control_plane, release)
    namespace.install({"workers": {"podLabels": {"app.kubernetes.io/name": "x", "tier": "7"}}})
    (worker,) = namespace.wait_for_pods("worker")
    expected = {"app.kubernetes.io/instance": release, "app.kubernetes.io/name": "conclave"}
    assert worker["metadata"]["labels"].items() >= (expected | {"tier": "7"}).items()


def test_bad_values_are_refused_by_name(namespace):
    for values, reason in [
        ({"worker": {"pods": 2}}, "worker"),
        ({"workers": {"pods": 0}}, "pods"),
        ({"flags": {"max-model-length": 9}}, "max-model-length"),
        ({"flags": {"drain-timeout-seconds": 0}}, "drain-timeout-seconds"),
        ({"flags": {"data-parallel-size": 2}}, "data-parallel-size"),
        ({"flags": {"expert-parallel-size": 2}}, "must divide the 1 ranks"),
        ({"env": {"HF_TOKEN": "secret"}}, "HF_TOKEN"),
        ({"model": {"name": "/data/model"}}, "name"),
        ({"model": {"name": "/models/a"}}, "model.volume"),
        ({"apiKey": {"value": "a", "existingSecret": "b"}}, "not both"),
        ({"controlTls": {"workerSecret": "a"}}, "coordinatorSecret"),
        ({"workers": {"hostNetwork": True}}, "networkPolicy.enabled"),
        ({"workers": {"cacheVolume": {"emptyDir": {}}}}, "kv-offloading-dir"),
        ({"workers": {"kind": "LeaderWorkerSet", "leaderWorkerSet": {"size": 2}}}, "must divide"),
    ]:
        result = namespace.try_to_install(values)
        assert result.returncode == 1
        assert reason in result.stderr
    assert namespace.list("deployments") == []


def test_the_schema_names_only_flags_that_the_coordinator_has(build_folder):
    schema = json.loads((CHART / "values.schema.json").read_text())
    usage = subprocess.check_output([build_folder / "conclave", "coordinator", "--help"], text=True)
    assert set(schema["properties"]["flags"]["properties"]) <= set(re.findall(r"--([\w-]+)", usage))
