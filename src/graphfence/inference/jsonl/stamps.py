"""Each output row has a stamp that says what produced it, so a run resumes only its own results.

A stamp is `VERSION-MODEL-SETTINGS-LINE`, where the last three are digests of eight hexadecimal
digits. Users keep their rows, so a change to any digest needs a new version, and the old versions
must still be read. Version 2 digests every byte of a model's weights, and version 1 only samples.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.adapters.adapter import ADAPTER_WEIGHTS
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.files import ADAPTER_CONFIG, CONFIG, ModelFiles
from graphfence.inference.checkpoints.quantized.kv_cache import has_fp8_cache
from graphfence.inference.checkpoints.stored import weight_files
from graphfence.inference.runtime.options import Options
from graphfence.inference.text.tokenizer import tokenizer_paths

VERSION = "2"
# The chunk size is part of version 2, and the samples are part of version 1.
_CHUNK_BYTES = 1 << 23
_SAMPLES, _SAMPLE_BYTES = 256, 256


@dataclass(frozen=True, slots=True)
class RunStamp:
    """The digests that all rows of one run share. The model has one for each stamp version."""

    model: Mapping[str, str]
    settings: str

    def for_line(self, line_digest: int) -> str:
        return f"{VERSION}-{self.model[VERSION]}-{self.settings}-{line_digest:08x}"

    def objection(self, stamp: str) -> str | None:
        """Why a row with this stamp belongs to another run. None if it may belong to this one."""
        version, *parts = stamp.split("-")
        if version not in self.model:
            return "was written by another version of graphfence"
        if parts[:1] != [self.model[version]]:
            return (
                "is from another model, adapter, dtype, --weights or --exact, "
                "or another --activations or --kv-cache-dtype"
            )
        if parts[1:2] != [self.settings]:
            return "was made with other settings"
        return None


def is_for_line(stamp: str, line_digest: int) -> bool:
    return stamp.split("-")[3:] == [f"{line_digest:08x}"]


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=4).digest())


def run_stamp(checkpoint: Checkpoint, options: Options, settings: Mapping[str, Any]) -> RunStamp:
    """`settings` are those that the user gave. A folder counts by its contents, not its name."""
    try:
        model = {
            "1": _model_digest(checkpoint, options, _samples),
            "2": _model_digest(checkpoint, options, _checksums),
        }
    except OSError as error:
        raise InputError(f"could not read {error.filename}: {error.strerror}") from error
    # Only the top level is sorted: the order of a schema's properties is that of the answer.
    text = json.dumps(sorted(settings.items()))
    return RunStamp(model, f"{digest(text.encode()):08x}")


def _model_digest(
    checkpoint: Checkpoint, options: Options, weights: Callable[[Path, list[str]], Iterator[bytes]]
) -> str:
    repack = checkpoint.quantization and checkpoint.quantization.repack
    numerics = options.dtype + (repack or "") + " exact" * options.exact
    if checkpoint.quantization and checkpoint.quantization.rounds_inputs:
        numerics += " fp8 activations"
    if has_fp8_cache(checkpoint.spec):
        numerics += " fp8 cache"
    model = hashlib.blake2b(numerics.encode(), digest_size=4)

    def add(files: ModelFiles, weight_names: list[str]) -> None:
        if files.revision is not None:
            model.update(files.revision.encode())
            return
        configs = filter(files.has, (CONFIG, ADAPTER_CONFIG, "generation_config.json"))
        for path in (*(files.folder / name for name in configs), *tokenizer_paths(files.folder)):
            model.update(path.read_bytes())
        # A missing file gets a better message when the weights are loaded.
        for piece in weights(files.folder, list(filter(files.has, weight_names))):
            model.update(piece)

    if checkpoint.files is None:
        model.update(checkpoint.name.encode())
    else:
        add(checkpoint.files, weight_files(checkpoint.files))
    if checkpoint.adapter is not None:
        add(checkpoint.adapter.files, [ADAPTER_WEIGHTS])
    return model.hexdigest()


def _checksums(folder: Path, names: list[str]) -> Iterator[bytes]:
    """A CRC of each chunk of each file. Threads share the work, so the disk sets the pace."""

    def checksum(path: Path, start: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return zlib.crc32(file.read(_CHUNK_BYTES)).to_bytes(4)

    with ThreadPoolExecutor() as pool:
        for path in (folder / name for name in names):
            starts = range(0, path.stat().st_size, _CHUNK_BYTES)
            yield from pool.map(checksum, [path] * len(starts), starts)


def _samples(folder: Path, _names: list[str]) -> Iterator[bytes]:
    """Version 1 took evenly spaced samples of every safetensors file in the folder."""
    for path in sorted(folder.glob("*.safetensors")):
        with open(path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                yield file.read(_SAMPLE_BYTES)
