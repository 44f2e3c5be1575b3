"""What a rank records of its script, and the files in which that reaches the parent."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch

from graphfence.codec import Codec
from graphfence.parity.scripts.samples import Sample

# `initial` is a parameter before its first step. `reduced` is an output after the script has
# all-reduced it. `layer` is an inner module's output. The parent derives each `update`.
Kind = Literal[
    "initial", "input", "layer", "output", "reduced", "loss", "gradient", "parameter", "update"
]

# Samples wait on their device, so that recording does not synchronize, until this much is pending.
_PENDING_BYTES = 64 << 20
MAX_BYTES_PER_RANK = 1 << 30


@dataclass(frozen=True, slots=True)
class Record:
    """Describes one sampled tensor.

    `owner` is a module, a compiled function or a parameter, and `path` leads to the tensor within
    an output. `call` counts the owner's calls within the step. `time` orders a rank's records.
    """

    kind: Kind
    step: int
    owner: str
    path: str = ""
    call: int = 0
    with_grad: bool = False
    line: str = ""
    # What CUDA graph trees did in the call: "warm-up", "record" or "replay".
    stage: str = ""
    time: int = 0
    shape: tuple[int, ...] = ()
    shard_set: str = ""


@dataclass(frozen=True, slots=True)
class Draw:
    """A random op. `digest` stands for the numbers that it drew."""

    op: str
    line: str
    step: int
    time: int
    elements: int
    digest: str
    in_forward: bool


@dataclass(slots=True)
class Summary:
    """What a rank knows at its end, apart from tensors."""

    steps: int = 0
    # Why recording ended before the script did, if it did.
    stopped: str = ""
    is_full: bool = False
    is_distributed: bool = False
    dtype: str = "float32"
    compile_calls: int = 0
    compiled_graphs: int = 0
    compiles_for_cuda: bool = False
    captured: bool = False
    dropout_line: str = ""
    unseeded_line: str = ""
    draws: tuple[Draw, ...] = ()
    # The `time` of each output that the script went on to give to a collective.
    communicated: tuple[int, ...] = ()
    # The step and owner of calls past the limit, which went unrecorded.
    truncated: tuple[tuple[int, str], ...] = ()
    # The modules and functions that call inner modules. Only the reference looks for them.
    with_layers: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class RankRecording:
    summary: Summary
    entries: list[tuple[Record, Sample]] = field(default_factory=list)


_CODEC = Codec([Record, Draw, Summary])


def summary_file(folder: Path, rank: int) -> Path:
    """It exists once the rank has recorded everything."""
    return folder / f"{rank}.json"


class RecordWriter:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._pending: list[tuple[Record, Sample]] = []
        self._files: list[tuple[Record, ...]] = []
        self._pending_bytes = self._total_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._total_bytes >= MAX_BYTES_PER_RANK

    def add(self, record: Record, sample: Sample) -> None:
        size = sum(part.nbytes for part in sample.parts)
        self._pending.append((record, sample))
        self._pending_bytes += size
        self._total_bytes += size
        if self._pending_bytes > _PENDING_BYTES:
            self._flush()

    def close(self, summary: Summary) -> None:
        self._flush()
        draft = self._folder / f"{self._rank}.draft"
        draft.write_text(_CODEC.dumps((summary, tuple(self._files))))
        draft.replace(summary_file(self._folder, self._rank))

    def _flush(self) -> None:
        parts = [part for _, sample in self._pending for part in sample.parts]
        for device in {part.device for part in parts if part.is_cuda}:
            # The samples were copied on whichever streams the script was using.
            torch.cuda.synchronize(device)
        tensors = {
            f"{index}/{dim}": part.cpu().contiguous()
            for index, (_, sample) in enumerate(self._pending)
            for dim, part in enumerate(sample.parts)
        }
        safetensors.torch.save_file(tensors, self._folder / f"{self._rank}-{len(self._files)}")
        self._files.append(tuple(record for record, _ in self._pending))
        self._pending, self._pending_bytes = [], 0


def read_rank(folder: Path, rank: int) -> RankRecording:
    """The tensors are mapped from their files, so they take no memory until they are compared."""
    summary, files = _CODEC.loads(summary_file(folder, rank).read_text())
    entries = []
    for number, records in enumerate(files):
        tensors = safetensors.torch.load_file(folder / f"{rank}-{number}")
        for index, record in enumerate(records):
            keys = (f"{index}/{dim}" for dim in range(max(1, len(record.shape))))
            parts = tuple(tensors[key] for key in keys if key in tensors)
            entries.append((record, Sample(record.shape, parts)))
    return RankRecording(summary, entries)
