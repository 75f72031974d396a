"""The files that must repeat the version or the licence agree with their one source."""

import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
VERSION = re.search(r"project\(conclave VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
CHART = yaml.safe_load((ROOT / "helm/Chart.yaml").read_text())


def test_the_program_has_the_version(build_folder):
    printed = subprocess.check_output([build_folder / "conclave", "--version"], text=True)
    assert printed == f"conclave {VERSION}\n"


def test_the_chart_has_the_version():
    assert (CHART["version"], CHART["appVersion"]) == (VERSION, VERSION)


def test_every_image_and_archive_that_is_named_has_the_version():
    files = [ROOT / "README.md"]
    for pattern in ("deploy/Dockerfile*", "deploy/**/*.yaml", "helm/**/*.yaml", "docs/**/*.md"):
        files += ROOT.glob(pattern)
    named = {
        (str(file.relative_to(ROOT)), version)
        for file in files
        for version in re.findall(r"conclave[:-](\d+\.\d+\.\d+)", file.read_text())
    }
    assert ("deploy/compose.yaml", VERSION) in named
    assert {(file, version) for file, version in named if version != VERSION} == set()


def test_the_chart_has_the_licence():
    licence = (ROOT / "LICENSE").read_text()
    assert (ROOT / "helm/LICENSE").read_text() == licence
    identifier = CHART["annotations"]["artifacthub.io/license"]
    assert licence.startswith(f"SPDX-License-Identifier: {identifier}\n")
