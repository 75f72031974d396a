"""A libcuda.so.1 that only says which CUDA it supports, and how its start went."""

import subprocess

SOURCE = """
extern "C" int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
extern "C" int cuInit(unsigned) { return START_RESULT; }
"""


def install_driver(folder, monkeypatch, version, start_result=0):
    """For programs that are started from now on. `version` is as in CUDA: 12.8 is 12080."""
    settings = [f"-DVERSION={version}", f"-DSTART_RESULT={start_result}"]
    command = ["c++", "-x", "c++", "-shared", "-fPIC", *settings, "-o", "libcuda.so.1", "-"]
    subprocess.run(command, cwd=folder, input=SOURCE, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
