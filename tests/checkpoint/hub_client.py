"""A repository of made-up files, and the probe that downloads it."""

import json
import random
import subprocess
from pathlib import Path

from tests.checkpoint.mock_hub import NAME, blob_hash

FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
INDEX = "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
SHARD_BYTES = 400_000
NEEDED = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "generation_config.json": b"{}",
    "chat_template.jinja": b"",
    TOOL_TEMPLATE: b"{{ tools }}",
    "added_tokens.json": b'{"<x>": 9}',
    "hf_quant_config.json": b'{"quantization": {}}',
    "quantize_config.json": b'{"bits": 4}',
    "quant_config.json": b'{"w_bit": 4}',
    INDEX: json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}).encode(),
    FIRST: random.Random(1).randbytes(SHARD_BYTES),
    SECOND: random.Random(2).randbytes(SHARD_BYTES),
}
UNNEEDED = {
    name: name.encode()
    for name in ("README.md", "pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors")
}
FIRST_HASH = blob_hash(FIRST, NEEDED[FIRST])


class Client:
    """Runs the probe with an environment of its own."""

    def __init__(self, probe, home, hub):
        self.probe, self.home = probe, home
        self.cache = home / ".cache" / "huggingface" / "hub"
        self.blobs = self.cache / "models--owner--model" / "blobs"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url}

    def start(self, model=NAME, revision="", cancel_at=2**62, **variables):
        return subprocess.Popen(
            [self.probe, "locate", model, revision, str(cancel_at)],
            env=self.environment | variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def locate(self, *arguments, **variables):
        return json.loads(finish(self.start(*arguments, **variables), 0).splitlines()[-1])

    def error(self, *arguments, **variables):
        return finish(self.start(*arguments, **variables), 1)

    def leave_partial(self, contents):
        self.blobs.mkdir(parents=True)
        (self.blobs / f"{FIRST_HASH}.incomplete").write_bytes(contents)


def finish(process, status):
    try:
        output = process.communicate(timeout=50)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def files_of(located):
    folder = Path(located["folder"])
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
