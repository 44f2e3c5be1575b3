"""Finds the families of models. Every file in this folder may declare some with `@family`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from graphfence.inference import models
from graphfence.inference.models.spec import Spec

# A function from transformers' config to our description of the model.
Reader = Callable[[Any], Spec]
# The readers of one `model_type`. A multimodal model has one for each `model_type` that its
# `text_config` may have, and any other model has a single one under None.
Family = dict[str | None, Reader]

_FAMILIES: dict[str, Family] = {}
_PER_LAYER_FIELDS: dict[str, tuple[str, ...]] = {}


def family(
    model_type: str, text_model: str | None = None, per_layer: tuple[str, ...] = ()
) -> Callable[[Reader], Reader]:
    """Declares the decorated function as the reader of configs with this `model_type`.

    For a multimodal model, `text_model` is the `model_type` of its `text_config`. The function is
    given that inner config, so one function can read the text model with and without a wrapper.
    `per_layer` has the sizes that the function reads from a text model's `per_layer_config`.
    """

    def declare(read: Reader) -> Reader:
        _FAMILIES.setdefault(model_type, {})[text_model] = read
        _PER_LAYER_FIELDS[model_type] = per_layer
        return read

    return declare


@functools.cache
def families() -> dict[str, Family]:
    """All families by `model_type`, in alphabetical order."""
    for module in pkgutil.iter_modules(models.__path__, prefix=f"{models.__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(_FAMILIES.items()))


def per_layer_fields(model_type: str) -> tuple[str, ...]:
    """The fields that may differ by layer in one of the `families`."""
    return _PER_LAYER_FIELDS[model_type]
