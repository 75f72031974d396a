"""`cmake --install` and scripts/package both give a program that runs away from the checkout."""

import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests import tiny_models

ROOT = Path(__file__).resolve().parents[2]
GLIBC = re.compile(r"(ld-linux.*|libc|libm|libmvec|libdl|libpthread|libresolv|librt)\.so\.\d+")
OF_THE_HOST = re.compile(r"(libibverbs|libnl-3|libnl-route-3|libstdc\+\+|libgcc_s)\.so")


@pytest.fixture(scope="module")
def installed(build_folder, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("an install")
    subprocess.run(["cmake", "--install", build_folder, "--prefix", prefix], check=True)
    return prefix


@pytest.fixture(scope="module")
def unpacked(build_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a bundle")
    tarball = subprocess.check_output(
        [ROOT / "scripts/package", "--no-build", "the output"],
        cwd=folder,
        env={**os.environ, "CONCLAVE_BUILD": str(build_folder)},
        text=True,
    ).removesuffix("\n")
    assert Path(tarball).parent == folder / "the output"
    subprocess.run(["tar", "--extract", "--file", tarball], cwd=folder, check=True)
    return (folder / Path(tarball).name.removesuffix(".tar.gz")).rename(folder / "moved again")


@pytest.fixture(params=["installed", "unpacked"])
def prefix(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.build("qwen3-moe", tmp_path_factory.mktemp("model"))


@contextmanager
def serving(prefix, model):
    """Yields a server of 2 ranks that was given no environment at all, and its address."""
    flags = ["--data-parallel-size=2", "--device=cpu", "--dtype=float32", "--threads=1"]
    command = [prefix / "bin/conclave", "serve", model, *flags, "--port=0", "--grpc-port=0"]
    with subprocess.Popen(command, cwd="/", env={}, stderr=subprocess.PIPE, text=True) as server:
        deadline = threading.Timer(120, server.kill)
        deadline.start()
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", log)):
                line = server.stderr.readline()
                assert line, f"the server ended before it was ready:\n{log}"
                log += line
            yield psutil.Process(server.pid), address[0]
        finally:
            server.terminate()
            server.wait()
            deadline.cancel()


def complete(address, **fields):
    request = urllib.request.Request(
        f"{address}/v1/completions",
        json.dumps(fields).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)["choices"][0]


def test_it_serves_what_transformers_computes(prefix, model):
    prompt = [40, 41, 200, 7, 99]
    with serving(prefix, model) as (_, address):
        choice = complete(
            address, model=str(model), prompt=prompt, max_tokens=1, temperature=0, logprobs=0
        )
    expected = tiny_models.reference_logprobs(model, prompt)[-1].max().item()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([expected], abs=1e-3)


def test_the_public_proto_compiles_alone(prefix, tmp_path):
    protos = prefix / "share/conclave/proto"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--python_out={tmp_path}"]
    subprocess.run([*command, "conclave/v1/inference.proto"], cwd=protos, check=True)
    assert (tmp_path / "conclave/v1/inference_pb2.py").exists()


def test_every_process_takes_all_but_the_runtimes_and_libibverbs_from_the_bundle(unpacked, model):
    with serving(unpacked, model) as (server, _):
        processes = [server, *server.children()]
        assert len(processes) == 3
        for process in processes:
            assert Path(process.exe()) == unpacked / "bin/conclave"
            mapped = [Path(region.path) for region in process.memory_maps()]
            libraries = [path for path in mapped if ".so" in path.suffixes]
            bundled = {path for path in libraries if not GLIBC.fullmatch(path.name)}
            hosts = {path for path in bundled if OF_THE_HOST.match(path.name)}
            assert not any(path.is_relative_to(unpacked) for path in hosts)
            assert bundled - hosts == set((unpacked / "lib/conclave").iterdir())


def test_the_hosts_infiniband_drivers_would_call_the_hosts_libibverbs(unpacked):
    variables = {"LD_DEBUG": "bindings"}
    result = subprocess.run(
        [unpacked / "bin/conclave", "--version"], env=variables, capture_output=True, text=True
    )
    # They look a name up in the same order as Gloo does.
    (library,) = re.findall(r"libgloo\S+ \[0\] to (.*) \[0\]: .*`ibv_open_device'", result.stderr)
    assert Path(library).name == "libibverbs.so.1"
    assert not Path(library).resolve().is_relative_to(unpacked)


def test_the_bundle_runs_on_a_host_with_no_libibverbs(unpacked, tmp_path):
    # The loader gives up on a library at the first file of that name.
    (tmp_path / "libibverbs.so.1").write_text("not a library")
    variables = {"LD_DEBUG": "bindings", "LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run(
        [unpacked / "bin/conclave", "--version"], env=variables, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.split()[0]) == (0, "conclave")
    assert re.search(r"libibverbs-optional.so \[0\]: .*`ibv_open_device'", result.stderr)


def test_the_loader_searches_no_folder_of_the_build_machine(prefix):
    section = subprocess.check_output(["readelf", "--dynamic", prefix / "bin/conclave"], text=True)
    assert re.findall(r"\((RPATH|RUNPATH)\).*\[(.*)\]", section) == [
        ("RPATH", "$ORIGIN/../lib/conclave")
    ]


def test_it_carries_the_licence(prefix):
    assert (prefix / "share/doc/conclave/LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_the_bundle_carries_its_libraries_notices(unpacked):
    notices = unpacked / "share/doc/conclave/third-party"
    for package in ["libgrpc", "libgloo", "libcurl", "libboost", "nlohmann-json"]:
        assert "copyright" in next(notices.glob(f"{package}*.copyright")).read_text().lower()
    assert "Apache License" in (notices / "common-licenses/Apache-2.0").read_text()
    (xgrammar,) = notices.glob("xgrammar-*")
    assert "Apache License" in (xgrammar / "LICENSE").read_text()
    assert "Kazuho Oku" in (xgrammar / "picojson.copyright").read_text()
