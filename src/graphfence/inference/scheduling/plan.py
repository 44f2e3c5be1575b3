"""One step as plain data. Every rank gets the same plan, so no rank decides anything itself."""

from typing import NamedTuple

from graphfence.inference.scheduling.request import Sampling

# The most sequences that run at once. Each has a slot from 1 up; slot 0 and page 0 are for padding.
SLOTS = 512
# The most tokens in a step. It bounds the activations' memory, and how long a decode can wait.
STEP_TOKENS = 2048
# A slot's row in page table `n` is `slot + n * TABLE_ROWS`.
TABLE_ROWS = SLOTS + 1
# The most snapshots of its recurrent state that one sequence has on order.
MOST_SNAPSHOTS = 7


class Admission(NamedTuple):
    """Starts a sequence in a slot.

    `adjusts` means that penalties, a bias, a grammar or a minimum length change its logits. Only
    then are its `prompt` and `new_tokens` given.
    """

    slot: int
    last_position: int
    sampling: Sampling
    adjusts: bool = False
    logprobs: bool = False
    prompt: tuple[int, ...] = ()
    new_tokens: tuple[int, ...] = ()
    # None of the `end_tokens` is chosen until the sequence's last position is `ends_from`.
    end_tokens: tuple[int, ...] = ()
    ends_from: int = 0


class Scoring(NamedTuple):
    """Asks for the log-probabilities of `tokens`, which follow a chunk's tokens from `first` on."""

    first: int
    tokens: tuple[int, ...]
    temperature: float
    # Whether the likeliest tokens at each position are wanted too.
    alternatives: bool


class Chunk(NamedTuple):
    """A part of a prompt to prefill. The prompt's last chunk `chooses` the first new token."""

    slot: int
    position: int
    tokens: tuple[int, ...]
    chooses: bool
    scoring: Scoring | None = None
    keeps_logits: bool = False


class SlotState(NamedTuple):
    """Where a sequence's recurrent state is, in the pool of entries. It holds until replaced."""

    slot: int
    entry: int
    # The entry from which a chunk starts: the sequence's own, or a snapshot that it reuses.
    source: int
    # (a length, the entry that gets a copy of the state when the sequence has that length)
    snapshots: tuple[tuple[int, int], ...] = ()


class Plan(NamedTuple):
    """Tokens are chosen for the `decodes`, which are slots, and then for the chunks that choose.

    A step with `drafts` has no chunks, and gives `1 + drafts` tokens for each decode.
    """

    admissions: tuple[Admission, ...] = ()
    # New entries of the page tables: (row, index, page).
    pages: tuple[tuple[int, int, int], ...] = ()
    decodes: tuple[int, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    # The length of the longest decoding sequence, with its new token. After drafts, an upper bound.
    longest: int = 0
    # (slot, the bits of the tokens that its grammar allows)
    masks: tuple[tuple[int, bytes], ...] = ()
    drafts: int = 0
    # Tokens that the draft model must prefill first, because they came in steps without it.
    catch_up: tuple[Chunk, ...] = ()
    # (slot, its last token) where the host kept fewer drafts than the device. Each is readmitted.
    rewinds: tuple[tuple[int, int], ...] = ()
    # Whether the step stops before its sampler, because its masks depend on the step before it.
    # They are computed during its forward pass, and come in the command that runs the sampler.
    awaits_masks: bool = False
    # For a model with recurrent layers: the slots whose entries have changed.
    states: tuple[SlotState, ...] = ()
