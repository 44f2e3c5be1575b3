"""A row's stamp says what it came from, so that a run resumes only its own results.

It is `VERSION-MODEL-SETTINGS-LINE`: 1, and three digests of eight hexadecimal digits. Users keep
stamps, so whatever changes a digest needs a new version, beside which this one is still read.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.files import ADAPTER_CONFIG, CONFIG, ModelFiles
from graphfence.inference.runtime.options import Options
from graphfence.inference.text.tokenizer import tokenizer_paths

VERSION = "1"
# Of a file of weights. Training changes nearly every weight, and reading all would take minutes.
_SAMPLES, _SAMPLE_BYTES = 256, 256


@dataclass(frozen=True, slots=True)
class Origin:
    """What all rows of one run share."""

    model: str
    settings: str

    def stamp(self, line: int) -> str:
        return f"{VERSION}-{self.model}-{self.settings}-{line:08x}"

    def objection(self, stamp: str) -> str | None:
        """Why a row with this stamp is of another run, whatever its line."""
        version, *parts = stamp.split("-")
        if version != VERSION:
            return "was written by another version of graphfence"
        if parts[:1] != [self.model]:
            return "is from another model, adapter, dtype, --weights or --exact"
        if parts[1:2] != [self.settings]:
            return "was made with other settings"
        return None


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=4).digest())


def find_origin(checkpoint: Checkpoint, options: Options, settings: Mapping[str, Any]) -> Origin:
    """`settings` are those that were given. A folder counts by what it holds, not by its name."""
    repack = checkpoint.quantization and checkpoint.quantization.repack
    numbers = options.dtype + (repack or "") + " exact" * options.exact
    model = hashlib.blake2b(numbers.encode(), digest_size=4)
    if checkpoint.files is None:
        model.update(checkpoint.name.encode())
    try:
        for files in (checkpoint.files, checkpoint.adapter.files if checkpoint.adapter else None):
            for piece in () if files is None else _contents(files):
                model.update(piece)
    except OSError as error:
        raise InputError(f"could not read {error.filename}: {error.strerror}") from error
    # Not sorted within a setting: the order of a schema's properties is that of the answer.
    text = json.dumps(sorted(settings.items()))
    return Origin(model.hexdigest(), f"{digest(text.encode()):08x}")


def _contents(files: ModelFiles) -> Iterator[bytes]:
    if files.revision is not None:
        yield files.revision.encode()
        return
    configs = [
        name for name in (CONFIG, ADAPTER_CONFIG, "generation_config.json") if files.has(name)
    ]
    for path in (*(files.folder / name for name in configs), *tokenizer_paths(files.folder)):
        yield path.read_bytes()
    for path in sorted(files.folder.glob("*.safetensors")):
        yield from _samples(path)


def _samples(path: Path) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        for sample in range(_SAMPLES):
            file.seek(size * sample // _SAMPLES)
            yield file.read(_SAMPLE_BYTES)
