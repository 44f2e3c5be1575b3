"""A step's batch as the kernels see it, and the sizes that they share with the runtime."""

from dataclasses import dataclass

from torch import Tensor

PAGE_TOKENS = 16
# On a GPU, a batch up to this size holds only decodes, and its 16-bit weights use mat-vec kernels.
SMALL_BATCH = 64
# Attention takes a prompt's chunk in blocks of at most this many queries.
QUERY_BLOCK_TOKENS = 128
# Context-length buckets for batch-1 decode. The last bucket covers every longer context.
CONTEXT_BUCKETS = (256, 512, 1024, 1536, 2048, 2064)
# The most parts into which attention divides the decodes of a batch.
MAX_SPLITS = 128


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens in a row: the decodes, then the chunks of prompts, then padding.

    All are int32. Padding belongs to slot 0 and writes to page 0, which no sequence has.
    """

    # [tokens] each. A row of the cache is page * `PAGE_TOKENS` + offset.
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    rows: Tensor
    # The number of decodes and of query blocks, then each block's first token and its length.
    layout: Tensor
    # [slots, pages of a sequence]
    page_table: Tensor
    # [`MAX_SPLITS` * heads] of zeros, on which attention counts its finished splits.
    arrivals: Tensor
    # The first token's pages, up to its context bucket. They save batch-1 decode a lookup.
    first_pages: Tensor
    # [tokens]: their rows in RoPE's table, where those are not their positions: see `long_rope`.
    long_rope_rows: Tensor | None = None

    @property
    def rope_rows(self) -> Tensor:
        return self.positions if self.long_rope_rows is None else self.long_rope_rows
