"""The scheduler against a plain model, on a pretended device whose cache rows hold their text."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from graphfence.inference.scheduling.request import Request
from graphfence.inference.scheduling.scheduler import Scheduler

PAGE, END = 4, 0


def next_token(text):
    return hash(tuple(text)) % 11


def plain(request):
    text = list(request.prompt)
    while len(text) < len(request.prompt) + request.limit:
        text.append(next_token(text))
        if text[-1] in request.end_tokens:
            break
    return text[len(request.prompt) :]


class Device:
    """It knows only the plans. A row of the cache holds all the text up to its token."""

    def __init__(self):
        self.rows, self.table, self.last, self.computed = {}, {}, {}, 0

    def row(self, slot, position):
        return self.table[slot, position // PAGE], position % PAGE

    def run(self, plan):
        """The tokens chosen, and the pages that each slot wrote."""
        self.table |= {(slot, index): page for slot, index, page in plan.pages}
        self.last |= {each.slot: (each.last_position, None) for each in plan.admissions}
        spans = [(slot, self.last[slot][0], self.last[slot][1:], True) for slot in plan.decodes]
        spans += [chunk[:4] for chunk in plan.chunks]
        assert plan.longest == max((self.last[slot][0] + 1 for slot in plan.decodes), default=0)
        written = {}
        for slot, start, tokens, _ in spans:
            for position, token in enumerate(tokens, start):
                before = self.rows[self.row(slot, position - 1)] if position else ()
                self.rows[self.row(slot, position)] = (*before, token)
                written.setdefault(slot, set()).add(self.row(slot, position)[0])
                self.computed += 1
        chosen = []
        for slot, start, tokens, chooses in spans:
            seen = [self.rows[self.row(slot, at)] for at in range(start + len(tokens))]
            assert seen == [seen[-1][: at + 1] for at in range(len(seen))]
            if chooses:
                assert self.last[slot][0] == len(seen) - 1
                chosen.append(next_token(seen[-1]))
                self.last[slot] = len(seen), chosen[-1]
        return chosen, written


class Run:
    def __init__(self, pages, slots=4, step_tokens=12, depth=1, grows=False):
        self.most, self.depth, self.step_tokens = pages, depth, step_tokens
        grow = (lambda wanted: min(wanted, pages)) if grows else None
        self.scheduler = Scheduler(PAGE, 0 if grows else pages, grow, slots, step_tokens)
        self.device, self.in_flight = Device(), deque()
        self.requests, self.tokens, self.open = [], [], []

    def add(self, request):
        self.scheduler.add(len(self.requests), request)
        self.open.append(len(self.requests))
        self.requests.append(request)
        self.tokens.append([])

    def end(self, owner):
        self.scheduler.remove(owner)
        self.open.remove(owner)

    def step(self):
        scheduler = self.scheduler
        while len(self.in_flight) < self.depth and (step := scheduler.plan()):
            chosen, written = self.device.run(step.plan)
            self.in_flight.append((step, chosen))
            self.check(step, written)
        while scheduler.refused:
            owner, tokens = scheduler.refused.pop()
            assert tokens == len(self.requests[owner].prompt) + len(self.tokens[owner])
            assert tokens > self.most * PAGE
            self.tokens[owner] = None
            self.open.remove(owner)
        step, chosen = self.in_flight.popleft() if self.in_flight else (None, [])
        for seat, token in zip(step.choosing if step else [], chosen, strict=True):
            if seat.live:
                scheduler.confirm(seat, token)
                request, tokens = seat.sequence.request, self.tokens[seat.sequence.owner]
                tokens.append(token)
                if token in request.end_tokens or len(tokens) == request.limit:
                    self.end(seat.sequence.owner)

    def check(self, step, written):
        plan, seats, pages = step.plan, self.scheduler.running.values(), self.scheduler.pages
        tokens = len(plan.decodes) + sum(len(chunk.tokens) for chunk in plan.chunks)
        assert 0 < tokens <= self.step_tokens
        held = {page for seat in seats for page in seat.pages}
        assert len(held) + pages.free == pages.total and 0 not in held
        for seat in seats:
            # Only a newcomer may share a page in the step that fills it.
            others = (own for slot, own in written.items() if slot != seat.slot)
            assert seat in step.admitted or not set(seat.pages) & set().union(*others)
            assert seat.sequence.request.grammar is None or seat.unconfirmed <= 1

    def drain(self):
        """The oldest is never overtaken for long, however many follow it."""
        while self.open:
            oldest = self.open[0]
            request = self.requests[oldest]
            for _ in range((len(request.prompt) + request.limit + 2) * (self.depth + 1)):
                if oldest in self.open:
                    self.step()
            assert oldest not in self.open
        assert self.scheduler.pages.free == self.scheduler.pages.total
        assert not self.scheduler.busy


requests = st.builds(
    Request,
    prompt=st.builds(
        lambda start, length, rest: (start,) * length + tuple(rest),
        st.integers(1, 2),
        st.integers(0, 20),
        st.lists(st.integers(0, 10), min_size=1, max_size=9),
    ),
    limit=st.integers(1, 25),
    end_tokens=st.sampled_from([(), (END,)]),
    grammar=st.sampled_from([None, None, "any"]),
)
# A request comes, so many steps pass, or (None) the youngest is cancelled.
events = st.lists(st.one_of(requests, requests, st.integers(1, 6), st.none()), max_size=30)


@settings(max_examples=200)
@given(
    events,
    st.integers(1, 24),
    st.integers(1, 6),
    st.integers(7, 30),
    st.integers(1, 3),
    st.booleans(),
)
def test_any_traffic_gets_the_plain_models_tokens_and_leaks_nothing(
    events, pages, slots, step_tokens, depth, grows
):
    run, cancelled = Run(pages, slots, step_tokens, depth, grows), set()
    for event in events:
        if isinstance(event, Request):
            run.add(event)
        elif event is not None:
            for _ in range(event):
                run.step()
        elif run.open:
            cancelled.add(run.open[-1])
            run.end(run.open[-1])
    run.drain()
    for owner, (request, tokens) in enumerate(zip(run.requests, run.tokens, strict=True)):
        expected = plain(request)
        fits = len(request.prompt) + len(expected) - 1 <= pages * PAGE
        if owner in cancelled:
            assert tokens == expected[: len(tokens)]
        else:
            assert tokens == (expected if fits else None)


def test_prompts_that_come_together_compute_their_prefix_once():
    run = Run(pages=40, step_tokens=100)
    for last in range(4):
        run.add(Request((7,) * 16 + (last,), 1))
    run.drain()
    assert run.device.computed == 16 + 4


def test_a_next_turn_computes_only_what_is_new():
    run = Run(pages=40, depth=3)
    run.add(Request((7,) * 10, 15))
    run.drain()
    run.add(Request((*(7,) * 10, *run.tokens[0], 1, 2), 1))
    run.device.computed = 0
    run.drain()
    # The last token of the answer was never taken in.
    assert run.device.computed == 3


def test_decodes_go_on_beside_a_long_prompt():
    run = Run(pages=40)
    run.add(Request((1,), 30))
    run.step()
    run.add(Request((2,) * 55, 1))
    for _ in range(5):
        run.step()
    assert list(map(len, run.tokens)) == [6, 1]


def test_a_full_cache_preempts_the_youngest():
    run = Run(pages=6)
    for token in (1, 2):
        run.add(Request((token,) * 5, 18))
    while not run.scheduler.preemptions:
        run.step()
    assert (list(run.scheduler.running), list(run.scheduler.waiting)) == ([0], [1])
