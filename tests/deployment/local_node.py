"""Stands in for a Kubernetes node: runs a pod's commands as processes of this machine.

Each pod has a network namespace, so ports stay as they are, and runs as its own user. Mount paths
and the names of Services are replaced in its arguments and variables. Nothing else is.
"""

import ctypes
import http.client
import itertools
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tests.serving.harness import Program, has_ended, wait_until
from tests.serving.namespaces import Host

PROBES = ("startup", "liveness", "readiness")


def expand(text, variables):
    """As Kubernetes does: $(NAME) is replaced if it is defined, and $$ is one $."""

    def replacement(match):
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", replacement, text)


def port_number(container, port):
    named = {entry["name"]: entry["containerPort"] for entry in container["ports"]}
    return port if isinstance(port, int) else named[port]


def call_on(host, function):
    """Calls it in a thread that has moved to the host's network."""

    def from_inside():
        with open(f"/proc/{host.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(from_inside).result()


class LocalNode:
    def __init__(self, stack, namespace, binary):
        self.stack, self.namespace = stack, namespace
        # The pods' user may not look into pytest's folders, or the checkout.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.folder.chmod(0o755)
        self.programs = self.folder / "bin"
        self.programs.mkdir()
        shutil.copy(binary, self.programs)
        (self.programs / "curl").symlink_to("/usr/bin/curl")
        self.gateway = Host(stack, "10.0.0.1")
        self.gateway.ip("link add name bridge0 type bridge")
        self.gateway.bring_up("bridge0")
        self._pods = []

    def admit(self, pod):
        """Gives it an address and its volumes, and starts nothing."""
        index = len(self._pods)
        host = Host(self.stack, f"10.0.0.{index + 2}")
        self.gateway.ip(f"link add name port{index} type veth peer name eth0 netns {host.pid}")
        self.gateway.ip(f"link set port{index} master bridge0 up")
        host.bring_up("eth0")
        self._pods.append(LocalPod(self, pod, host, self.folder / str(index)))
        return self._pods[-1]

    def resolve(self, name, port):
        """Where a Service would send a connection now, if anywhere."""
        service = self.namespace.get("services", name)["spec"]
        (target,) = (entry["targetPort"] for entry in service["ports"] if entry["port"] == port)
        for pod in self._pods:
            if service["selector"].items() <= pod.metadata["labels"].items() and (
                service.get("publishNotReadyAddresses") or pod.passes("readiness")
            ):
                return f"{pod.host.address}:{port_number(pod.container, target)}"
        return None


class LocalPod:
    def __init__(self, node, pod, host, folder):
        self._node, self._folder, self.host = node, folder, host
        self.metadata, self._spec = pod["metadata"], pod["spec"]
        (self.container,) = self._spec["containers"]
        self._identity = self._spec["securityContext"]
        self.volumes = {
            volume["name"]: self._make(volume) for volume in self._spec.get("volumes", [])
        }
        # More addresses to replace.
        self.addresses = {}
        self.program = None
        self._runs = itertools.count()

    def initialize(self):
        """Runs the init containers. Gives the last one that ran, which may have failed."""
        for container in self._spec.get("initContainers", []):
            self.program = self._run(container)
            if self.program.exit_status() != 0:
                break
        return self.program

    def start(self):
        if last := self.initialize():
            assert last.exit_status() == 0, last.log()
        self.restart()

    def restart(self):
        self.program = self._run(self.container)

    def kill(self):
        children = [] if has_ended(self.program.process) else self.program.process.children()
        self.program.kill()
        wait_until(lambda: all(map(has_ended, children)))

    def passes(self, probe):
        settings = self.container[f"{probe}Probe"]
        address = (self.host.address, port_number(self.container, settings["httpGet"]["port"]))
        try:
            with closing(http.client.HTTPConnection(*address)) as connection:
                connection.sock = self._node.gateway.dial(address, settings["timeoutSeconds"])
                connection.request("GET", settings["httpGet"]["path"])
                return 200 <= connection.getresponse().status < 400
        except OSError:
            return False

    def passing_probes(self):
        return {probe for probe in PROBES if self.passes(probe)}

    def _make(self, volume):
        if "hostPath" in volume:
            return Path(volume["hostPath"]["path"])
        folder = self._folder / volume["name"]
        folder.mkdir(parents=True)
        if source := volume.get("secret"):
            for key, text in self._node.namespace.secret(source["secretName"]).items():
                (folder / key).write_text(text)
                (folder / key).chmod(source["defaultMode"])
                os.chown(folder / key, 0, self._identity["fsGroup"])
        else:
            assert "emptyDir" in volume
            folder.chmod(0o777)
        return folder

    def _variables(self, container):
        variables = {}
        for entry in container["env"]:
            source = entry.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                value = self._node.namespace.secret(reference["name"])[reference["key"]]
            elif source:
                value = {"status.podIP": self.host.address}[source["fieldRef"]["fieldPath"]]
            else:
                value = expand(entry.get("value", ""), variables)
            variables[entry["name"]] = value
        return variables

    def _localize(self, text, container):
        flag, value = re.fullmatch(r"(?s)(--[\w-]+=)?(.*)", text).groups("")
        if flag in ("--coordinator=", "--server="):
            name, port = value.split(":")
            address = self._node.resolve(name, int(port))
            assert address, f"the Service {name} has no endpoint"
            return flag + address
        if url := re.fullmatch(r"http://([\w-]+):(\d+)(/.*)", text):
            return f"http://{self._node.resolve(url[1], int(url[2]))}{url[3]}"
        for mount in container.get("volumeMounts", []):
            if Path(value).is_relative_to(mount["mountPath"]):
                inside = Path(value).relative_to(mount["mountPath"])
                return f"{flag}{self.volumes[mount['name']] / inside}"
        return flag + self.addresses.get(value, value)

    def _run(self, container):
        variables = self._variables(container)
        words = [expand(word, variables) for word in container["command"] + container["args"]]
        # Nothing names /tmp, which is a mount too.
        variables = {"TMPDIR": "/tmp", **variables}
        user, group, volumes_group = (
            self._identity[key] for key in ("runAsUser", "runAsGroup", "fsGroup")
        )
        command = [*self.host.prefix, "setpriv", "--no-new-privs", f"--reuid={user}"]
        command += [f"--regid={group}", f"--groups={volumes_group}"]
        command += ["env", "--chdir=/", "--ignore-environment", f"PATH={self._node.programs}"]
        command += [f"{name}={self._localize(text, container)}" for name, text in variables.items()]
        command += [self._localize(word, container) for word in words]
        self._folder.mkdir(exist_ok=True)
        program = Program(command, self._folder / f"{next(self._runs)}.log")
        # pytest shows this only for a test that failed.
        self._node.stack.callback(lambda: print(self.metadata["name"], program.log(), sep="\n"))
        self._node.stack.callback(program.kill)
        return program
