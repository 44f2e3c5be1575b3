"""What all commands share: the --json file, and who prints under torchrun."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from graphfence.launch.rank import is_first_rank

SCHEMA = 1


def writable(path: Path | None) -> Path | None:
    """Refuses a file that cannot be written before the work is done, not after."""
    if path is not None and not os.access(path.parent, os.W_OK):
        raise typer.BadParameter(f"the folder {path.parent} does not exist or is not writable")
    return path


JsonOption = Annotated[
    Path | None,
    typer.Option(
        "--json", dir_okay=False, callback=writable, help="Also write the result to this file."
    ),
]


def write_json(path: Path | None, fields: Mapping[str, Any]) -> None:
    if path is not None and is_first_rank():
        path.write_text(json.dumps({"schema": SCHEMA, **fields}, indent=2) + "\n", "utf-8")
