"""A plain model, a pretended device whose cache rows hold their text, and an engine around it."""

from collections import deque

from graphfence.inference.scheduling.scheduler import Scheduler
from graphfence.inference.scheduling.speculating import Speculating

PAGE, END = 4, 0


def next_token(text, masked=False):
    """The grammar allows only even tokens."""
    token = hash(tuple(text)) % 11
    return token - token % 2 if masked else token


def plain(request):
    text = list(request.prompt)
    while len(text) < len(request.prompt) + request.limit:
        text.append(next_token(text, request.grammar is not None))
        if text[-1] in request.end_tokens:
            break
    return text[len(request.prompt) :]


class Rows:
    """A row of the cache holds all the text up to its token."""

    def __init__(self, table):
        self.rows, self.table = {}, table

    def row(self, slot, position):
        return self.table[slot, position // PAGE], position % PAGE

    def write(self, slot, start, tokens):
        for position, token in enumerate(tokens, start):
            before = self.rows[self.row(slot, position - 1)] if position else ()
            self.rows[self.row(slot, position)] = (*before, token)
        return {self.row(slot, at)[0] for at in range(start, start + len(tokens))}

    def text(self, slot, length):
        seen = [self.rows[self.row(slot, at)] for at in range(length)]
        assert seen == [seen[-1][: at + 1] for at in range(length)]
        return seen[-1]


class Device:
    """It knows only the plans. About one draft in `wrong_in` is wrong, and with 0 none."""

    def __init__(self, drafting):
        self.table, self.last, self.masked, self.computed = {}, {}, {}, 0
        self.cache, self.draft_cache = Rows(self.table), Rows(self.table)
        self.drafting, self.wrong_in = drafting, 4

    def run(self, plan):
        """The tokens kept for each that chooses, and the pages that each slot wrote."""
        self.table |= {(slot, index): page for slot, index, page in plan.pages}
        for each in plan.admissions:
            self.last[each.slot] = each.last_position, dict(plan.rewinds).get(each.slot)
            self.masked[each.slot] = each.adjusts
        for chunk in plan.catch_up:
            self.draft_cache.write(*chunk[:3])
        longest = max((self.last[slot][0] + 1 for slot in plan.decodes), default=0)
        assert plan.longest >= longest if self.drafting else plan.longest == longest
        assert not (plan.drafts and (plan.chunks or longest + plan.drafts > self.drafting.context))
        spans = [(s, self.last[s][0], self.drafted(s, plan.drafts), True) for s in plan.decodes]
        spans += [chunk[:4] for chunk in plan.chunks]
        written = {slot: self.cache.write(slot, start, tokens) for slot, start, tokens, _ in spans}
        self.computed += sum(len(tokens) for _, _, tokens, _ in spans)
        chosen = []
        for slot, start, tokens, chooses in spans:
            text = self.cache.text(slot, start + len(tokens))
            if chooses:
                known = len(text) - plan.drafts
                assert self.last[slot][0] == known - 1
                kept = [next_token(text[:known], self.masked[slot])]
                while text[known + len(kept) - 1 :][:1] == (kept[-1],):
                    kept.append(next_token(text[: known + len(kept)]))
                chosen.append(kept)
                self.last[slot] = known - 1 + len(kept), kept[-1]
        return chosen, written

    def drafted(self, slot, drafts):
        position, token = self.last[slot]
        text = (*self.cache.text(slot, position), token)
        for _ in range(drafts):
            is_wrong = self.wrong_in and hash((*text, 1)) % self.wrong_in == 0
            text += ((next_token(text) + is_wrong) % 11,)
        if drafts and self.drafting.model_cost:
            self.draft_cache.write(slot, position - 1, text[position - 1 : -1])
            assert self.draft_cache.text(slot, len(text) - 1) == text[:-1]
        return text[position:]


class Run:
    def __init__(self, pages, slots=4, step_tokens=12, depth=1, grows=False, drafting=None):
        self.most, self.depth, self.step_tokens = pages, depth, step_tokens
        grow = (lambda wanted: min(wanted, pages)) if grows else None
        limits = PAGE, 0 if grows else pages, grow, slots, step_tokens
        self.scheduler = Speculating(drafting, *limits) if drafting else Scheduler(*limits)
        self.device, self.in_flight = Device(drafting), deque()
        self.requests, self.tokens, self.open, self.plans = [], [], [], []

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
            self.plans.append(step.plan)
            self.check(step, written)
        while scheduler.refused:
            owner, tokens = scheduler.refused.pop()
            assert tokens == len(self.requests[owner].prompt) + len(self.tokens[owner])
            assert tokens > self.most * PAGE
            self.tokens[owner] = None
            self.open.remove(owner)
        if self.in_flight:
            step, chosen = self.in_flight.popleft()
            kept = [self.take(*each) for each in zip(step.choosing, chosen, strict=True)]
            if step.plan.drafts:
                scheduler.settle(step, list(map(len, chosen)), kept)

    def take(self, seat, given):
        request, tokens = seat.sequence.request, self.tokens[seat.sequence.owner]
        for count, token in enumerate(given):
            if not seat.live or (request.grammar and token % 2):
                return count
            self.scheduler.confirm(seat, token)
            tokens.append(token)
            if token in request.end_tokens or len(tokens) == request.limit:
                self.end(seat.sequence.owner)
        return len(given)

    def check(self, step, written):
        plan, seats, pages = step.plan, self.scheduler.running.values(), self.scheduler.pages
        tokens = len(plan.decodes) + sum(len(chunk.tokens) for chunk in plan.chunks)
        assert 0 < tokens <= self.step_tokens
        assert sum(len(chunk.tokens) for chunk in plan.catch_up) <= self.step_tokens
        held = {page for seat in seats for page in seat.pages}
        assert len(held) + pages.free == pages.total and 0 not in held
        for seat in seats:
            # Only a newcomer may share a page in the step that fills it.
            others = (own for slot, own in written.items() if slot != seat.slot)
            assert seat in step.admitted or not set(seat.pages) & set().union(*others)
            steps = sum(seat in each.choosing for each, _ in self.in_flight)
            assert seat.sequence.request.grammar is None or steps <= 1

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
