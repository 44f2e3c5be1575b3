"""What all the attention kernels take."""

from typing import NamedTuple

from torch import Tensor


class AttentionArguments(NamedTuple):
    """The fields are named as the kernels' parameters. See `AttentionOps.attend` and `Batch`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    sinks: Tensor | None
    slots: Tensor
    positions: Tensor
    page_table: Tensor
    # The output, and a factor on it if the values are cached with a scale.
    result: tuple[Tensor, float | None]
    # Scores are in base 2, whose powers the hardware computes directly.
    scale: float
    # The length of a row of the page table.
    stride: int
    skipped: int
    WINDOW: int
    HEADS: int
    KV_HEADS: int
    GROUP: int
    WIDTH: int
