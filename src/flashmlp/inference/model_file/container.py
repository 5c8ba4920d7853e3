"""The file itself: safetensors, with a JSON description and a checksum in its metadata."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from flashmlp.array_types import Array
from flashmlp.errors import ModelFileError
from flashmlp.files import PathLike, write_bytes

FORMAT_VERSION = 1
_METADATA_KEY = "flashmlp"

type ArrayDict = dict[str, Array]


def check_format_version(version: Any, source_name: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ModelFileError(
            f"{source_name} has format version {int(version)}, and this flashmlp reads up to {FORMAT_VERSION}. "
            "Upgrade flashmlp."
        )


def write_model_file(path: PathLike, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    text = json.dumps(description)
    # One metadata entry, because safetensors writes several in no fixed order.
    envelope = {"version": FORMAT_VERSION, "sha256": _compute_checksum(text, contiguous_arrays), "model": text}
    write_bytes(path, safetensors.numpy.save(contiguous_arrays, {_METADATA_KEY: json.dumps(envelope)}))


@contextmanager
def open_model_file(path: PathLike) -> Iterator[tuple[dict[str, Any], ArrayDict]]:
    """Yield the description and the arrays. An error in decoding them is reported as a damaged file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            envelope = json.loads((file.metadata() or {})[_METADATA_KEY])
            check_format_version(envelope["version"], path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if envelope["sha256"] != _compute_checksum(envelope["model"], arrays):
            raise ModelFileError(f"{path} is damaged: its checksum does not match. Use a copy, or train again.")
        yield json.loads(envelope["model"]), arrays
    except ModelFileError, OSError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ModelFileError(f"{path} is damaged, or is not a flashmlp model ({reason}).") from error


def _compute_checksum(description: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        digest.update(json.dumps([name, arrays[name].dtype.name, arrays[name].shape]).encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
