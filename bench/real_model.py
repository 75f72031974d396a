"""The small published model that scripts/serve defaults to."""

from pathlib import Path

from huggingface_hub import snapshot_download

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def local_folder(model: str) -> Path:
    """Takes a folder, or a Hugging Face name to download."""
    if Path(model).is_dir():
        return Path(model)
    patterns = ["*.json", "*.jinja", "model*.safetensors"]
    return Path(snapshot_download(model, allow_patterns=patterns))
