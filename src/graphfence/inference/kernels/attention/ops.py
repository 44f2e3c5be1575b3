"""What attention asks of its kernels.

`keys` and `values` are one layer's cache, [pages, KV heads, `PAGE_TOKENS`, head width].
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.linear.linear import Linear


class CacheScales(NamedTuple):
    """A cache in fp8 holds its keys and values divided by these, and clamped to e4m3's range."""

    keys: float
    values: float


UNSCALED = CacheScales(1.0, 1.0)


class HeadTable(NamedTuple):
    """Where a rank's heads are in a table of the model's query heads and then its key heads."""

    width: int
    all_queries: int
    all_keys: int
    first_query: int
    queries: int
    first_key: int
    keys: int
    # 1 if the rank before has the first key head too, and fills its place. Otherwise 0.
    shared: int


class AttentionOps(Protocol):
    def locate(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        last_tokens: Tensor,
        last_positions: Tensor,
        page_table: Tensor,
        first_pages: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A batch's tokens, positions and rows. It also fills `first_pages`.

        A position of -1 stands for the slot's last.
        """

    def qkv(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        rotation: Tensor,
        batch: Batch,
        keys: Tensor,
        values: Tensor,
        cache_scales: CacheScales = UNSCALED,
        value_norm: bool = False,
    ) -> Tensor:
        """Caches the keys and values, and returns the queries as [tokens, heads, head width].

        A row of `rotation` holds the cosines of one position, then the sines. With `value_norm`,
        each head's values get an RMS norm that has no weight.
        """

    def queries(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        head_norm: Tensor,
        eps: float,
        rotation: Tensor,
        batch: Batch,
    ) -> Tensor:
        """`qkv` for a matrix that holds only queries. It caches nothing."""

    def qkv_squares(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        table: HeadTable,
    ) -> tuple[Tensor, Tensor]:
        """The start of `qkv` for a norm across all heads: the projection, and its squares.

        Those are float32 [tokens, heads of the `table`]: each head's sum, and zeros for the heads
        that other ranks fill in. So adding the ranks' tables rounds nothing.
        """

    def qkv_normed(
        self,
        projected: Tensor,
        squares: Tensor,
        table: HeadTable,
        norms: tuple[Tensor, Tensor],
        eps: float,
        rotation: Tensor,
        batch: Batch,
        keys: Tensor,
        values: Tensor,
        cache_scales: CacheScales = UNSCALED,
    ) -> Tensor:
        """The rest of `qkv`, given the sum of the ranks' `squares`."""

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scale: float,
        window: int,
        group: int,
        skipped: int,
        sinks: Tensor | None = None,
        exact: bool = False,
        cache_scales: CacheScales = UNSCALED,
    ) -> Tensor:
        """Causal attention over the last `window` tokens (0: all), as [tokens, heads * width].

        Query head `h` uses KV head `(h + skipped) // group`: a shard may begin inside a group.
        A head's sink is one more score in its softmax. The result for padding is undefined.
        """
