"""The kernels of speculation against their reference, and the search against a plain one."""

import random

import pytest
import torch

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.drafting import reference as reference_drafting
from graphfence.inference.kernels.drafting.ops import MATCHED_TOKENS
from graphfence.inference.kernels.sampling.ops import SETTINGS

tuned = pytest.importorskip("graphfence.inference.kernels.drafting.tuned")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOTH = pytest.mark.parametrize("ops", [reference_drafting, tuned], ids=["reference", "tuned"])
SPARE = 9


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class State:
    """The texts in shuffled slots and pages, whose other rows hold noise."""

    def __init__(self, texts, seed):
        draw, width = random.Random(seed), max(map(len, texts)) // PAGE_TOKENS + 2
        self.slots = draw.sample(range(1, SPARE), len(texts))
        self.seats = integers([*self.slots, 0])
        pages = draw.sample(range(1, SPARE * width + 1), SPARE * width)
        self.table = integers(pages).view(SPARE, width)
        self.history = integers(draw.choices(range(3), k=(len(pages) + 1) * PAGE_TOKENS))
        self.last = integers([0] * (SPARE + 64)), integers([0] * (SPARE + 64))
        for slot, text in zip(self.slots, texts, strict=True):
            self.history[self.rows(slot, range(len(text) - 1))] = integers(text[:-1])
            self.last[0][slot], self.last[1][slot] = text[-1], len(text) - 1

    def rows(self, slot, positions):
        pages = self.table[slot].tolist()
        return [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]


def continued(text, count):
    def matched(end):
        lengths = range(min(end, MATCHED_TOKENS) + 1)
        return max(n for n in lengths if text[end - n : end] == text[len(text) - n :])

    source = max(range(1, len(text)), key=lambda end: (matched(end), end))
    return (text[source:] * count)[:count]


@BOTH
@pytest.mark.parametrize(("seed", "drafts"), list(enumerate([1, 3, 7, 15])))
def test_a_draft_is_what_followed_the_longest_and_then_latest_match(ops, seed, drafts):
    draw = random.Random(seed)
    shapes = [(2, 2), (9, 50), (17, 2), (60, 3), (300, 4), (2200, 2 + 10 * seed)]
    texts = [draw.choices(range(kinds), k=length) for length, kinds in shapes]
    state = State(texts, seed)
    expected = state.history.clone()
    for slot, text in zip(state.slots, texts, strict=True):
        rows = state.rows(slot, range(len(text), len(text) + drafts))
        expected[rows] = integers(continued(text, drafts))
    ops.look_up(state.seats, *state.last, state.table, state.history, drafts)
    assert torch.equal(state.history, expected)


@pytest.mark.parametrize(
    ("offset", "count", "apart", "size"),
    [(-1, 2, 0, 8), (1, 1, 2, 8), (3, 1, 1, 4), (0, 5, 1, 32), (0, 16, 0, 64)],
)
def test_rows_are_laid_out_as_the_reference_does(offset, count, apart, size):
    found = []
    for ops in (reference_drafting, tuned):
        torch.manual_seed(0)
        state = State([[5, 6], list(range(16)), list(range(30, 61))], count)
        keys, settings = torch.randint(2**32, (SPARE + 64,)), torch.rand(SPARE + 64, SETTINGS)
        slots = (*state.last, keys.to(DEVICE), settings.to(DEVICE))
        newest = integers([70, 71, -1, 73, 74, 75, 76, 77])[apart - 1 :: apart] if apart else None
        batch = tuple(integers([99] * size) for _ in range(4))
        places = state.table, state.history
        ops.lay_out(state.seats, newest, offset, count, *places, slots, SPARE, batch)
        found.append((state.history, *slots, *batch))
    assert all(map(torch.equal, *found))


@BOTH
def test_choices_count_up_to_the_first_wrong_draft(ops):
    state = State([[0, 1]] * 4, 0)
    tokens = integers([1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 0, 0, 0])
    chosen = integers([2, 3, 4, 2, 9, 4, 9, 3, 4, -1, 3, 4, 0, 0, 0])
    ops.accept(state.seats, 3, tokens, chosen, *state.last, -2)
    assert chosen.tolist() == [2, 3, 4, 2, 9, -2, 9, -2, -2, -1, -2, -2, 0, 0, 0]
    assert state.last[0][[*state.slots, 0]].tolist() == [4, 9, 9, -1, 0]
    assert state.last[1][[*state.slots, 0]].tolist() == [4, 3, 2, 2, 0]
