"""The running numbers of autograd's nodes."""

from typing import Any

from graphfence.compat.hooks import hook

# The number that the next node of this thread will get.
next_node_number = hook("torch._C._autograd:_get_sequence_nr")


def number_of(node: Any) -> int:
    return node._sequence_nr()
