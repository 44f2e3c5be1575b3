"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphfence.errors import InputError, one_line

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
_SMALL_FILES = (
    CONFIG,
    ADAPTER_CONFIG,
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer*.json",
    *VOCABULARY_FILES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """`folder` has the configuration and the tokenizer. A hub's weights come on `fetch`.

    `name` and `revision` are what transformers' `from_pretrained` takes for the same files: a
    folder as it was typed, or a hub id and its commit.
    """

    folder: Path
    name: str
    revision: str | None = None

    def has(self, name: str) -> bool:
        return os.path.exists(self.folder / name)

    def paths(self) -> list[Path]:
        """The model's own files in the folder: its configs, its tokenizer and its weights."""
        patterns = (*_SMALL_FILES, "*.safetensors", "*/*.safetensors")
        return [path for pattern in patterns for path in self.folder.glob(pattern)]

    def refuse_gguf(self) -> None:
        """Call it when a file is missing, to name the cause if this is a model in GGUF format."""
        # A hub repository's weights are not downloaded yet, so there only its name can tell.
        named_so = self.revision is not None and "gguf" in self.name.lower()
        if named_so or any(self.folder.glob("*.gguf")):
            raise _gguf_error(self.name)

    def fetch(self, names: Sequence[str]) -> None:
        if self.revision is not None and not all(map(self.has, names)):
            _download(self.name, names, self.revision)

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name
        if not os.path.lexists(path):
            return None
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not readable JSON: {error}") from error
        except RecursionError:
            raise InputError(f"{path} is not readable JSON: it is nested too deeply") from None
        if not isinstance(fields, dict):
            raise InputError(f"{path} does not hold a JSON object")
        return fields


def find_files(model: str, revision: str | None = None) -> ModelFiles:
    """Finds a folder, or downloads a hub model's small files. A folder has no `revision`."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        if not os.access(path, os.X_OK):
            raise InputError(f"the folder {model} cannot be opened: check its permissions")
        return ModelFiles(Path(path).absolute(), path)
    # A hub id may end in .gguf too. It has exactly one slash.
    if path.lower().endswith(".gguf") and (os.path.isfile(path) or path.count("/") != 1):
        raise _gguf_error(model)
    if os.path.isfile(path):
        raise InputError(f"{model} is a file: give the folder that holds its config")
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            folder = _download(model, _SMALL_FILES, revision)
    except _NotServed:
        # transformers fetches only the files that it opens, so its cache may lack some of ours.
        if (cached := _cached(model, revision)) is None:
            raise
        folder = cached
        _require_cached(model, folder)
    # A snapshot's folder is named for its commit, so the weights will match the config.
    return ModelFiles(folder, model, folder.name)


def local_paths(model: str) -> list[Path]:
    """The model's own files if `model` names a folder, and otherwise none."""
    return find_files(model).paths() if os.path.isdir(os.path.expanduser(model)) else []


def _gguf_error(name: str) -> InputError:
    return InputError(
        f"{one_line(name)} is in GGUF, llama.cpp's format, which graphfence does not read: give "
        "the Hugging Face checkpoint (config.json and safetensors) that it was made from"
    )


class _NotServed(InputError):
    """The hub cannot be reached, or denies this user access to the model."""


def _cached(hub_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in (CONFIG, ADAPTER_CONFIG):
        if isinstance(path := try_to_load_from_cache(hub_id, name, revision=revision), str):
            return Path(path).parent
    return None


def _require_cached(hub_id: str, snapshot: Path) -> None:
    """Refuses a cache that lacks a file which is known to exist and would change the model."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = {file.path for file in get_cached_repo_tree(hub_id, revision=snapshot.name)}
        if ADAPTER_CONFIG in listed and not (snapshot / ADAPTER_CONFIG).exists():
            raise InputError(f"{hub_id}'s {ADAPTER_CONFIG} is not in the cache: check the network")


def _download(hub_id: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    at = f" at revision {one_line(repr(revision))}" if revision is not None else ""
    try:
        folder = snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns))
    except errors.HFValidationError as error:
        name = one_line(repr(hub_id))
        raise InputError(f"{name} is not a folder, a hub id or random:NAME") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"there is no {hub_id}{at}: give a branch, a tag or a commit") from error
    except errors.GatedRepoError as error:
        raise _NotServed(
            f"{hub_id} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise _NotServed(
            f"{hub_id} is not a folder and not in the cache{at}, and the hub did not serve it: "
            "check the name and the network"
        ) from error
    except errors.HfHubHTTPError as error:
        raise _NotServed(
            f"{hub_id} is not a folder, and the hub answered {error.response.status_code}: "
            "check the name, or run `hf auth login` if the model is private"
        ) from error
    except Exception as error:  # a full disk, or any error of the HTTP library
        raise _NotServed(f"{hub_id}{at} could not be downloaded: {one_line(error)}") from error
    return Path(folder)
