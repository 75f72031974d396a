"""Stands in for the build back end of a package whose source archive is only being downloaded.

pip asks the back end for an archive's metadata, which the archive already holds. The real back
end would first have pip fetch and run build tools that no hash pins. Fetching the archive by its
address instead would pass over the index that the machine is set up to use.
"""

import shutil
from email import message_from_bytes
from pathlib import Path


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: object) -> str:
    name = message_from_bytes(Path("PKG-INFO").read_bytes())["Name"]
    folder = Path(metadata_directory, f"{name}.dist-info")
    folder.mkdir()
    shutil.copy("PKG-INFO", folder / "METADATA")
    return folder.name
