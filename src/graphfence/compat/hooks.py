"""Looks up private PyTorch names, so that a missing one is named and never worked around."""

import ctypes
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
        raise _missing(name.replace(":", ".")) from None


def native_flag(name: str) -> ctypes.c_bool:
    """Resolves the C++ variable `namespace::Class::member`."""
    symbol = "".join(f"{len(part)}{part}" for part in name.split("::"))
    try:
        return ctypes.c_bool.in_dll(ctypes.CDLL(torch._C.__file__), f"_ZN{symbol}E")
    except ValueError:
        raise _missing(name) from None


def _missing(name: str) -> MissingHookError:
    return MissingHookError(
        f"PyTorch {torch.__version__} has no {name}, which the checker needs: "
        "use PyTorch 2.11 to 2.16, or a newer graphfence"
    )
