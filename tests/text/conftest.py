import json
import subprocess
from pathlib import Path

import httpx
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

START = "<｜begin▁of▁sentence｜>"
HUB_MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.fixture(scope="session")
def probe(build_folder):
    """Calls text_probe, and returns its result or raises its error as a ValueError."""
    program = build_folder / "tests" / "text" / "text_probe"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(operation, **request):
            process.stdin.write(json.dumps({"operation": operation, **request}).encode() + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
            assert line, f"text_probe died with status {process.wait()}"
            reply = json.loads(line)
            if "error" in reply:
                raise ValueError(reply["error"])
            return reply["result"]

        yield call


@pytest.fixture
def encode(probe, tmp_path):
    """A built-in encoding's prompt, less its start token. By default, thinking is off."""

    def call(messages, config=(), defaults=(("thinking", False),), **variables):
        (tmp_path / "config.json").write_text(json.dumps(dict(config)))
        variables = {**dict(defaults), **variables, "messages": messages}
        prompt = probe("built_in", folder=str(tmp_path), variables=variables)
        assert prompt.startswith(START)
        return prompt.removeprefix(START)

    return call


def hub_file(model, name):
    try:
        return hf_hub_download(model, name, local_files_only=True)
    except LocalEntryNotFoundError:
        return hf_hub_download(model, name)


@pytest.fixture(scope="session", params=HUB_MODELS)
def hub_folder(request):
    """A folder with a published model's tokenizer.json and tokenizer_config.json."""
    try:
        hub_file(request.param, "tokenizer_config.json")
        return Path(hub_file(request.param, "tokenizer.json")).parent
    except RepositoryNotFoundError:
        # A user's mirror may lack it. CI does not expect this skip, so a wrong name shows.
        pytest.skip(f"the hub does not have {request.param}")
    # The client raises the first if it cannot ask about a file, and the second in mid-download.
    except (LocalEntryNotFoundError, httpx.TransportError) as error:
        pytest.skip(f"the hub cannot be reached for {request.param}: {error}")
