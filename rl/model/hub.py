"""Finds the folder that a `--model` stands for."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from rl.errors import UserError
from rl.model.geometry import read_geometry
from rl.model.quantization import read_format
from rl.model.shards import INDEX, MTP_FILES, SINGLE, listed_files

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]


def locate(model: str) -> Path:
    """A local folder, or the download of a hub id. A model that would be refused is refused before its weights."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) or path.exists():
        raise UserError(f"--model {model} is neither a folder nor a hub id such as Qwen/Qwen3.5-4B.")
    try:
        folder = Path(snapshot_download(model, allow_patterns=SMALL_FILES))
        read_geometry(folder)
        read_format(folder)
        weights = listed_files(folder) if (folder / INDEX).exists() else ["model*.safetensors"]
        return Path(snapshot_download(model, allow_patterns=[*SMALL_FILES, *weights, SINGLE, MTP_FILES]))
    except (HfHubHTTPError, HFValidationError, OSError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"--model {model} is no folder here, and the hub did not supply it: {reason}") from None
