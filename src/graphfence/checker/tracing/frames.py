"""Tells whose code a frame runs: the user's, a library's, PyTorch's and Python's, or ours."""

import linecache
import os
import re
import site
import sysconfig
from functools import lru_cache
from pathlib import Path

import torch

from graphfence.checker.analysis.findings import Frame
from graphfence.checker.analysis.phrases import installed_as

# The name under which a generated module's globals hold its Program.
PROGRAM = "__graphfence_program__"


def _folders(*paths: str | Path) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in paths)


_PACKAGE = Path(__file__).parents[2]
_TORCH = Path(torch.__file__).parent
_OURS = (
    *_folders(*(_PACKAGE / room for room in ("checker", "compat", "distributed/launch"))),
    # Only a dispatch mode or a tap makes an op pass through here.
    str(_TORCH / "_ops.py"),
    "<frozen",
)
_LIBRARIES = _folders(*site.getsitepackages(), site.getusersitepackages(), _PACKAGE)
_PYTHON = _folders(sysconfig.get_path("stdlib"))
# What `pytest` and `accelerate` are as commands.
_COMMANDS = sysconfig.get_path("scripts")
# Triton launches kernels for PyTorch, and the other wraps its deprecated functions.
_PART_OF_TORCH = re.compile(r"/triton/|/typing_extensions\.py$")
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.*)_at_\d+$")


@lru_cache(maxsize=8192)
def kind_of(file: str) -> str:
    """One of a Frame's kinds, or `ours`, or `fx` for the code of an FX graph."""
    if file.startswith("<eval_with_key>"):
        return "fx"
    if file.startswith(_OURS):
        return "ours"
    if file.startswith(_folders(_TORCH)):
        return "base"
    if file.startswith(_LIBRARIES) or installed_as(file):
        return "base" if _PART_OF_TORCH.search(file) else "library"
    is_command = os.path.dirname(file) == _COMMANDS and not file.endswith(".py")
    return "base" if is_command or file.startswith(_PYTHON) else "user"


@lru_cache(maxsize=16384)
def frame_at(file: str, line: int, function: str) -> Frame:
    kind = kind_of(file)
    source = linecache.getline(file, line).strip() if kind in ("user", "library") else ""
    path = file if file.startswith("<") else os.path.abspath(file)
    return Frame(path, line, _RESUMED.sub(r"\1", function), kind, source)
