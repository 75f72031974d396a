"""The check that keeps one name from being defined twice in the program."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / "scripts/lib/namespaces.py"


def inside(namespace, code):
    return f"namespace {namespace}{' ' * bool(namespace)}{{\n{code}\n}}  // namespace {namespace}"


def faults_of(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    run = subprocess.run([sys.executable, CHECK, root], capture_output=True, text=True)
    assert run.returncode == bool(run.stdout), run.stderr
    return run.stdout.splitlines()


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("struct Request {\n};", "class Request final : public Base {\n};", "Request"),
        ("struct [[nodiscard]] Reply {", "class Reply\n    : public Base {", "Reply"),
        ("template <typename T>\nT Twice(T a) {", "template <class T>\nT Twice(T b) {", "Twice(T)"),
        ("enum class Kind : uint8_t { kA };", "struct Kind {};", "Kind"),
        ("inline constexpr int kMost = 1;", "inline constexpr size_t kMost{2};", "kMost"),
        ("inline int Half(int a) { return 0; }", "constexpr int Half(int b) {\n}", "Half(int)"),
    ],
)
def test_a_name_that_two_files_define_is_a_fault(tmp_path, first, second, name):
    files = {
        "net/a.h": inside("conclave::net", first),
        "net/b/b.cc": inside("conclave::net", second),
    }
    line = 3 if first.startswith("template") else 2
    assert faults_of(tmp_path, files) == [
        f"conclave::net::{name} is defined in net/a.h:{line} and net/b/b.cc:{line}"
    ]


def test_a_name_may_repeat_in_another_namespace_or_as_an_overload(tmp_path):
    request = "struct Request {\n};"
    files = {
        "net/a.h": inside("conclave::net", request + "\ninline int Half(int a) { return 0; }"),
        "net/b.h": inside(
            "conclave::net", "struct Request;\ninline int Half(long a) { return 0; }"
        ),
        "net/c.cc": inside("conclave::net", inside("", request)),
        "worker/a.h": inside("conclave::worker", request),
    }
    assert faults_of(tmp_path, files) == []


def test_code_outside_its_folders_namespace_is_a_fault(tmp_path):
    files = {"net/a.h": inside("conclave", "struct A {};"), "base/b.h": "struct B {};"}
    files["net/c.cc"] = inside("conclave::worker", "class Engine;\nvoid Run() {}")
    assert faults_of(tmp_path, files) == [
        "base/b.h:1: this is outside the namespace conclave",
        "net/a.h:2: this is outside the namespace conclave::net",
        "net/c.cc:3: this is outside the namespace conclave::net",
    ]
