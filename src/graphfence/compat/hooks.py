"""Looks up private PyTorch names, so that a missing one is named and never worked around."""

import pkgutil
from typing import Any

import torch

from graphfence.errors import GraphfenceError


class MissingHookError(GraphfenceError):
    """This PyTorch lacks something that the checker cannot see without."""


def hook(name: str) -> Any:
    """Resolves `package.module:attribute.attribute`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise MissingHookError(
            f"PyTorch {torch.__version__} has no {name.replace(':', '.')}, which the checker "
            "needs: use PyTorch 2.11 to 2.13, or a newer graphfence"
        ) from None
