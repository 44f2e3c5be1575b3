"""What speculation asks of its kernels. All work on integers, so the two kinds agree exactly.

`sequence_slots` has the slot of each sequence of a step, and then zeros for padding.
`history` has the token of each row of the cache, so the page table finds a sequence's text. The
last token is not there yet, but in the sequence's slot. Its drafts are put after that.
"""

from typing import Protocol

from torch import Tensor

# The longest end of a text that is compared with what came before.
MATCHED_TOKENS = 8


class DraftOps(Protocol):
    def look_up(
        self,
        sequence_slots: Tensor,
        last_tokens: Tensor,
        last_positions: Tensor,
        page_table: Tensor,
        history: Tensor,
        drafts: int,
    ) -> None:
        """Drafts what followed the longest earlier match of each text's end; of several, the last.

        Where that runs into the end, it repeats.
        """

    def lay_out(
        self,
        sequence_slots: Tensor,
        newest: Tensor | None,
        offset: int,
        count: int,
        page_table: Tensor,
        history: Tensor,
        state: tuple[Tensor, Tensor, Tensor, Tensor],
        spare: int,
        batch: tuple[Tensor, Tensor, Tensor, Tensor],
    ) -> None:
        """Writes a `batch` (tokens, positions, slots, layout) of `count` decodes a sequence.

        They begin `offset` after its last position. The last takes its entry of `newest`,
        if given, which goes to `history` too. `state` is the slots' last tokens, last positions,
        noise keys and settings. There, slot `spare + row` is set up to choose what follows `row`.
        """

    def accept(
        self,
        sequence_slots: Tensor,
        width: int,
        tokens: Tensor,
        chosen: Tensor,
        last_tokens: Tensor,
        last_positions: Tensor,
        dropped: int,
    ) -> None:
        """Moves each slot on over what was `chosen` after its `width` tokens.

        A choice counts if every draft before it was the choice there. Others become `dropped`.
        """
