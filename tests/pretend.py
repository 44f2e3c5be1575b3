"""A plain model, a pretended device whose cache rows hold their text, and an engine around it."""

from collections import deque
from itertools import chain

from graphfence.inference.scheduling.plan import TABLE_ROWS
from graphfence.inference.scheduling.scheduler import Scheduler
from graphfence.inference.scheduling.speculating import SpeculativeScheduler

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
    """A row of the cache holds its table, and all the text up to its token.

    Each table has its turn in a step, as each layer does.
    """

    def __init__(self, table, windows=(0,)):
        self.rows, self.table, self.windows = {}, table, windows

    def row(self, table, slot, position):
        return self.table[slot + table * TABLE_ROWS, position // PAGE], position % PAGE

    def write(self, slot, start, tokens, table=0):
        for position, token in enumerate(tokens, start):
            before = self.rows[self.row(table, slot, position - 1)] if position else (table,)
            self.rows[self.row(table, slot, position)] = (*before, token)
        return {self.row(table, slot, at)[0] for at in range(start, start + len(tokens))}

    def text(self, slot, start, length, table=0):
        """As the tokens from `start` on see it."""
        window = self.windows[table]
        seen = range(max(0, start - window + 1) if window else 0, length)
        rows = [self.rows[self.row(table, slot, at)] for at in seen]
        assert rows == [(table, *rows[-1][1 : at + 2]) for at in seen]
        return rows[-1][1:]


class States:
    """A recurrent state is all the text that it has taken in, and cannot be cut back.

    As in the kernels, decodes leave their tokens beside it, for the next step to take in.
    """

    def __init__(self, keeps_snapshots=True):
        self.table, self.entries, self.keeps_snapshots = {}, {}, keeps_snapshots

    def run(self, spans, are_chunks):
        """Gives the text that each slot's last token sees. The spans run side by side."""
        texts, written, read = {}, [], set()
        for (slot, start, tokens), is_chunk in zip(spans, are_chunks, strict=True):
            _, entry, source, snapshots = self.table[slot]
            source = source if is_chunk and self.keeps_snapshots else entry
            taken_in, recent = self.entries[source] if start else ((), ())
            assert len(taken_in) <= start <= len(taken_in) + (0 if is_chunk else len(recent))
            texts[slot] = text = (*taken_in, *recent)[:start] + tuple(tokens)
            written.append((entry, (text, ()) if is_chunk else (text[:start], text[start:])))
            for length, snapshot in snapshots if self.keeps_snapshots else ():
                assert length % PAGE == 0
                if start < length <= len(text):
                    written.append((snapshot, (text[:length], ())))
            read |= {source} - {entry}
        assert len(dict(written)) == len(written) and not dict(written).keys() & {0, *read}
        self.entries |= written
        return texts


class Device:
    """It knows only the plans. About one draft in `wrong_in` is wrong, and with 0 none."""

    def __init__(self, drafting, windows):
        self.table, self.last, self.masked, self.computed = {}, {}, {}, 0
        self.cache, self.draft_cache = Rows(self.table, windows), Rows(self.table)
        self.drafting, self.wrong_in = drafting, 4
        self.states, self.draft_states = States(), States(keeps_snapshots=False)

    def run(self, plan):
        """The tokens kept for each that chooses, and the pages that each slot wrote."""
        self.table |= {(slot, index): page for slot, index, page in plan.pages}
        for each in plan.admissions:
            self.last[each.slot] = each.last_position, dict(plan.rewinds).get(each.slot)
            self.masked[each.slot] = each.adjusts
        for states in (self.states, self.draft_states):
            states.table |= {each.slot: each for each in plan.states}
        for chunk in plan.catch_up:
            self.draft_cache.write(*chunk[:3])
            if self.drafting.recurrent:
                self.draft_states.run([chunk[:3]], [True])
        longest = max((self.last[slot][0] + 1 for slot in plan.decodes), default=0)
        assert plan.longest >= longest if self.drafting else plan.longest == longest
        assert not (plan.drafts and (plan.chunks or longest + plan.drafts > self.drafting.context))
        spans = [(s, self.last[s][0], self.drafted(s, plan.drafts), True) for s in plan.decodes]
        spans += [chunk[:4] for chunk in plan.chunks]
        written, texts = {span[0]: set() for span in spans}, {}
        for table in range(len(self.cache.windows)):
            for slot, start, tokens, _ in spans:
                written[slot] |= self.cache.write(slot, start, tokens, table)
            for slot, start, tokens, _ in spans:
                text = self.cache.text(slot, start, start + len(tokens), table)
                assert texts.setdefault(slot, text) == text
        if self.states.table:
            are_chunks = [index >= len(plan.decodes) for index in range(len(spans))]
            assert self.states.run([span[:3] for span in spans], are_chunks) == texts
        self.computed += sum(len(tokens) for _, _, tokens, _ in spans)
        chosen = []
        for slot, _, _, chooses in spans:
            text = texts[slot]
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
        text = (*self.cache.text(slot, position, position), token)
        for _ in range(drafts):
            is_wrong = self.wrong_in and hash((*text, 1)) % self.wrong_in == 0
            text += ((next_token(text) + is_wrong) % 11,)
        if drafts and self.drafting.model_cost:
            self.draft_cache.write(slot, position - 1, text[position - 1 : -1])
            assert self.draft_cache.text(slot, 0, len(text) - 1) == text[:-1]
            if self.drafting.recurrent:
                span = slot, position - 1, text[position - 1 : -1]
                assert self.draft_states.run([span], [False]) == {slot: text[:-1]}
        return text[position:]


class Run:
    def __init__(
        self,
        pages,
        slots=4,
        step_tokens=12,
        depth=1,
        grows=False,
        drafting=None,
        windows=(0,),
        pages_per_state=0,
        rope_switch=0,
    ):
        self.windows, self.most_held = windows, 0
        self.most, self.depth, self.step_tokens = pages, depth, step_tokens
        grow = (lambda wanted: min(wanted, pages)) if grows else None
        limits = PAGE, 0 if grows else pages, grow, slots, step_tokens, windows, pages_per_state
        limits += (rope_switch,)
        self.scheduler = SpeculativeScheduler(drafting, *limits) if drafting else Scheduler(*limits)
        self.device, self.in_flight = Device(drafting, windows), deque()
        self.requests, self.tokens, self.open, self.plans = [], [], [], []

    def fits(self, tokens):
        """In each table, whatever one token sees."""
        needed = 0
        for window in self.windows:
            oldest = [max(0, at - window + 1) if window else 0 for at in range(tokens)]
            needed += max(at // PAGE - first // PAGE + 1 for at, first in enumerate(oldest))
        return needed <= self.most * len(self.windows)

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
            assert not self.fits(tokens)
            self.tokens[owner] = None
            self.open.remove(owner)
        if self.in_flight:
            step, chosen = self.in_flight.popleft()
            kept = [self.take(*each) for each in zip(step.choosing, chosen, strict=True)]
            if step.plan.drafts:
                scheduler.finish_drafts(step, list(map(len, chosen)), kept)

    def take(self, running, given):
        request, tokens = running.sequence.request, self.tokens[running.sequence.owner]
        for count, token in enumerate(given):
            if not running.live or (request.grammar and token % 2):
                return count
            self.scheduler.confirm(running, token)
            tokens.append(token)
            if token in request.end_tokens or len(tokens) == request.limit:
                self.end(running.sequence.owner)
        return len(given)

    def check(self, step, written):
        plan, batch, pages = step.plan, self.scheduler.running.values(), self.scheduler.pages
        tokens = len(plan.decodes) + sum(len(chunk.tokens) for chunk in plan.chunks)
        assert 0 < tokens <= self.step_tokens
        assert sum(len(chunk.tokens) for chunk in plan.catch_up) <= self.step_tokens
        held = {page for running in batch for page in chain(*running.tables)} - {0}
        assert len(held) + pages.free == pages.total and 0 not in set().union(*written.values())
        if states := self.scheduler.states:
            own = [(each.state.entry, *each.state.pending.values()) for each in batch]
            assert len(set(chain(*own))) == sum(map(len, own))
            entries = {*chain(*own), *(each.state.source for each in batch)} - {0}
            assert len(entries) + states.pool.free == states.pool.total
            assert states.pool._by_hash.keys() <= pages._by_hash.keys()
        self.most_held = max(self.most_held, len(held))
        for running in batch:
            # Only a newcomer may share a page in the step that fills it.
            others = (own for slot, own in written.items() if slot != running.slot)
            shared = set(chain(*running.tables)) & set().union(*others)
            assert running in step.admitted or not shared
            steps = sum(running in each.choosing for each, _ in self.in_flight)
            if isinstance(self.scheduler, SpeculativeScheduler):
                assert running.sequence.request.grammar is None or steps <= 1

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
        if states := self.scheduler.states:
            assert states.pool.free == states.pool.total
