"""One step as plain data. Every rank gets the same plan, and decides nothing."""

from typing import NamedTuple

from graphfence.inference.scheduling.request import Sampling

# The most sequences that run at once, in slots 1 and up. Slot 0 and page 0 are for padding.
SLOTS = 512
# The most tokens in a step. It bounds the activations' memory, and how long a decode waits.
STEP_TOKENS = 2048
# A slot's row in page table `n` is `slot + n * TABLE_ROWS`.
TABLE_ROWS = SLOTS + 1


class Admission(NamedTuple):
    """A sequence takes a slot. `prompt` and `new_tokens` are given only if it `adjusts` logits."""

    slot: int
    last_position: int
    sampling: Sampling
    adjusts: bool = False
    logprobs: bool = False
    prompt: tuple[int, ...] = ()
    new_tokens: tuple[int, ...] = ()


class Chunk(NamedTuple):
    """Known tokens to take in. The chunk that ends them `chooses` the next."""

    slot: int
    position: int
    tokens: tuple[int, ...]
    chooses: bool
    # The tokens that follow its first ones, if their log-probabilities are wanted.
    scored: tuple[int, ...] = ()
    keeps_logits: bool = False


class Plan(NamedTuple):
    """Tokens are chosen for the `decodes`, which are slots, and then for the chunks that choose.

    A step with `drafts` has no chunks, and gives `1 + drafts` tokens for each decode.
    """

    admissions: tuple[Admission, ...] = ()
    # New entries of the page tables: (row, index, page).
    pages: tuple[tuple[int, int, int], ...] = ()
    decodes: tuple[int, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    # The context of the longest that decodes, with its new token. After drafts, a bound on it.
    longest: int = 0
    # (slot, the bits of the tokens that its grammar allows, in hexadecimal)
    masks: tuple[tuple[int, str], ...] = ()
    drafts: int = 0
    # What the draft model takes in first, having sat out the steps that brought it.
    catch_up: tuple[Chunk, ...] = ()
    # (slot, its last token), where the host kept fewer than the device. Each is admitted again.
    rewinds: tuple[tuple[int, int], ...] = ()
