"""A model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphfence.errors import InputError

_SMALL_FILES = ("*.json", "*.jinja", "tokenizer.model", "merges.txt")


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """`folder` has the configuration and the tokenizer. A hub's weights come on `fetch`."""

    folder: Path
    hub_id: str | None = None

    def fetch(self, names: Sequence[str]) -> None:
        if self.hub_id is not None and not all((self.folder / name).exists() for name in names):
            # A snapshot's folder is named for its commit, so the weights match the config.
            _download(self.hub_id, names, revision=self.folder.name)

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name
        if not path.exists():
            return None
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not readable JSON: {error}") from error
        if not isinstance(fields, dict):
            raise InputError(f"{path} does not hold a JSON object")
        return fields


def find_files(model: str) -> ModelFiles:
    path = Path(model).expanduser()
    if model and path.is_dir():
        return ModelFiles(path.absolute())
    if path.is_file():
        raise InputError(f"{model} is a file: give the folder that holds config.json")
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        return ModelFiles(_download(model, _SMALL_FILES), model)


def _download(hub_id: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns))
    except errors.HFValidationError as error:
        raise InputError(f"{hub_id!r} is not a folder, a hub id or random:NAME") from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"{hub_id} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"{hub_id} is not a folder and not in the cache, and the hub did not serve it: "
            "check the name and the network"
        ) from error
    except errors.HfHubHTTPError as error:
        raise InputError(
            f"{hub_id} is not a folder, and the hub answered {error.response.status_code}: "
            "check the name, or run `hf auth login` if the model is private"
        ) from error
    return Path(folder)
