"""No sequence reads a key that was rotated by longrope's other set of frequencies."""

from hypothesis import given, settings
from hypothesis import strategies as st
from inference.scheduling.test_scheduler import draftings, events
from pretend import Device, Run, plain

from graphfence.inference.scheduling.request import Request


class Rotating(Device):
    """It notes of each row whether a long sequence wrote it, deciding that as the kernels do."""

    def __init__(self, drafting, windows, switch):
        super().__init__(drafting, windows)
        self.switch, self.is_long = switch, {}

    def run(self, plan):
        last = {slot: position for slot, (position, _) in self.last.items()}
        last |= {each.slot: each.last_position for each in plan.admissions}
        spans = [(slot, last[slot], last[slot] + 1 + plan.drafts) for slot in plan.decodes]
        spans += [(slot, start, start + len(tokens)) for slot, start, tokens, *_ in plan.chunks]
        result = super().run(plan)
        for table, window in enumerate(self.cache.windows):
            for slot, start, stop in spans:
                for position in range(start, stop):
                    self.is_long[self.cache.row(table, slot, position)] = last[slot] >= self.switch
            for slot, start, stop in spans:
                seen = range(max(0, start - window + 1) if window else 0, stop)
                kinds = {self.is_long[self.cache.row(table, slot, position)] for position in seen}
                assert (
                    kinds
                    == {last[slot] >= self.switch}
                    == {max(stop, last[slot] + 1) > self.switch}
                )
        return result


@settings(max_examples=150)
@given(
    events,
    st.integers(8, 24),
    st.integers(7, 30),
    st.integers(1, 3),
    st.none() | draftings,
    st.sampled_from([(0,), (9,), (0, 5)]),
    st.integers(1, 30),
)
def test_any_traffic_crosses_the_switch_with_all_its_keys(
    events, pages, step_tokens, depth, drafting, windows, switch
):
    windows = (0,) if drafting and drafting.model_cost else windows
    run = Run(pages, 4, step_tokens, depth, drafting=drafting, windows=windows, rope_switch=switch)
    run.device = Rotating(drafting, windows, switch)
    for event in events:
        if isinstance(event, Request):
            run.add(event)
        else:
            for _ in range(event or 0):
                run.step()
    # A sequence that crosses the switch goes behind those that run, which may all end before it.
    for _ in range(sum(len(each.prompt) + each.limit + 2 for each in run.requests) * (depth + 1)):
        if run.open:
            run.step()
    assert not run.open and run.scheduler.pages.free == run.scheduler.pages.total
    for request, tokens in zip(run.requests, run.tokens, strict=True):
        expected = plain(request)
        assert tokens == (expected if run.fits(len(request.prompt) + len(expected) - 1) else None)
