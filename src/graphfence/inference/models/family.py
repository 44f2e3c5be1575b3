"""Finds the families of models. Every file in this folder may declare some with `@family`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphfence.inference import models
from graphfence.inference.models.spec import Spec

# A function from transformers' config to our description of the model.
Reader = Callable[[Any], Spec]


@dataclass(frozen=True, slots=True)
class Family:
    read: Reader
    # For a multimodal model: the `model_type` of its `text_config`, which is the part that we run.
    text_model: str | None


_FAMILIES: dict[str, Family] = {}


def family(model_type: str, text_model: str | None = None) -> Callable[[Reader], Reader]:
    """Declares the decorated function as the reader of configs with this `model_type`."""

    def declare(read: Reader) -> Reader:
        _FAMILIES[model_type] = Family(read, text_model)
        return read

    return declare


@functools.cache
def families() -> dict[str, Family]:
    """All families by `model_type`, in alphabetical order."""
    for module in pkgutil.iter_modules(models.__path__, prefix=f"{models.__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(_FAMILIES.items()))
