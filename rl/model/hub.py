"""Finds the checkpoint that a `--model` stands for."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
from huggingface_hub import parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, SafetensorsParsingError

from rl.errors import UserError
from rl.model.checkpoint import Checkpoint
from rl.model.geometry import read_geometry
from rl.model.quantization import read_format
from rl.model.shards import INDEX, MTP_FILES, SINGLE, Stored, listed_files

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
HEADERS_AT_ONCE = 16


def open_model(model: str, with_weights: bool = True) -> Checkpoint:
    """Without weights, a hub model's tensors are listed from their files' headers, and cannot be read."""
    if with_weights or Path(model).expanduser().is_dir():
        return Checkpoint(locate(model))
    with _from_hub(model) as folder:
        names = list(listed_files(folder)) if (folder / INDEX).exists() else [SINGLE]
        if all((folder / name).exists() for name in names):
            return Checkpoint(folder)
        with ThreadPoolExecutor(HEADERS_AT_ONCE) as pool:
            headers = list(pool.map(partial(parse_safetensors_file_metadata, model, revision=folder.name), names))
    listing = {
        name: Stored(folder / file, name, tensor.dtype, tuple(tensor.shape))
        for file, header in zip(names, headers, strict=True)
        for name, tensor in header.tensors.items()
    }
    return Checkpoint(folder, listing)


def locate(model: str) -> Path:
    """A local folder, or the download of a hub id. A model that would be refused is refused before its weights."""
    if (path := Path(model).expanduser()).is_dir():
        return path.resolve()
    with _from_hub(model) as folder:
        weights = listed_files(folder) if (folder / INDEX).exists() else ["model*.safetensors"]
        return Path(snapshot_download(model, allow_patterns=[*SMALL_FILES, *weights, SINGLE, MTP_FILES]))


@contextmanager
def _from_hub(model: str) -> Iterator[Path]:
    """Yields a folder with the model's small files."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) or Path(model).exists():
        raise UserError(f"--model {model} is neither a folder nor a hub id such as Qwen/Qwen3.5-4B.")
    try:
        folder = Path(snapshot_download(model, allow_patterns=SMALL_FILES))
        read_geometry(folder)
        read_format(folder)
        yield folder
    except (HfHubHTTPError, HFValidationError, SafetensorsParsingError, httpx.HTTPError, OSError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(f"--model {model} is no folder here, and the hub did not supply it: {reason}") from None
