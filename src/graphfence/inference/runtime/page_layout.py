"""Which page table each layer uses, and which layers keep their pages in the same tensors.

Layers with a sliding window get page tables of their own, so that their old pages can be freed.
All tables draw on one pool of pages, so a freed page can serve any of them.
"""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.models.spec import Spec
from graphfence.inference.scheduling.limits import STEP_LIMITS, StepLimits

# Each table costs a step one small kernel.
_MOST_TABLES = 8
# The layout is chosen for sequences that are this many windows long.
_TYPICAL_WINDOWS = 4
# The bounds on `PageLayout.pages_per_state`, for models that are nearly all of one kind of layer.
_FEWEST_PAGES_PER_STATE, _MOST_PAGES_PER_STATE = 4, 256


@dataclass(frozen=True, slots=True)
class PageLayout:
    # For each page table: its window, or 0 if it keeps every page. Those with 0 come first.
    windows: tuple[int, ...]
    # For each layer: its page table, and its place among that table's layers. Layers that have the
    # same place and the same shape of state share tensors, in which they use different pages.
    tables: tuple[int, ...]
    places: tuple[int, ...]
    # The cache has one recurrent state for this many pages, or none if it is 0.
    pages_per_state: int = 0
    # The model's `Spec.rope_switch`: sequences on its two sides cannot share pages.
    rope_switch: int = 0
    # The slots that the rank has room for, and the largest step.
    limits: StepLimits = STEP_LIMITS[0]


def single_table(spec: Spec) -> PageLayout:
    """One page table for all layers, which keeps every page."""
    layers = len(spec.layers)
    return _for_model(PageLayout((0,), (0,) * layers, tuple(range(layers))), spec)


def by_window(spec: Spec) -> PageLayout:
    """The layout that takes the least memory. It follows the whole model, so all ranks agree."""
    states = spec.states(spec.shards(1)[0], torch.bfloat16)
    paged = [{name: each for name, each in state.items() if each.paged} for state in states]
    windows = {
        layer: each.window if each.window < spec.context else 0
        for layer, state in enumerate(paged)
        for each in state.values()
    }
    if not (length := _TYPICAL_WINDOWS * max(windows.values(), default=0)):
        return single_table(spec)

    def memory(layout: PageLayout) -> int:
        tensors = {
            (place, name, each.heads, each.shape, each.dtype): each.entry_bytes
            for place, state in zip(layout.places, paged, strict=True)
            for name, each in state.items()
        }
        return sum(tensors.values()) * sum(window or length for window in layout.windows)

    depths = range(max(Counter(windows.values()).values()), 0, -1)
    layouts = (_layout(windows, depth, len(spec.layers)) for depth in depths)
    allowed = (layout for layout in layouts if len(layout.windows) <= _MOST_TABLES)
    best = min([single_table(spec), *allowed], key=memory)
    return _for_model(best, spec)


def _for_model(layout: PageLayout, spec: Spec) -> PageLayout:
    return replace(layout, pages_per_state=_pages_per_state(spec), rope_switch=spec.rope_switch)


def _pages_per_state(spec: Spec) -> int:
    """As many pages as weigh what one recurrent state does, so each kind gets half of the cache."""
    if not spec.is_recurrent:
        return 0
    whole = spec.shards(1)[0]
    page_bytes = spec.entry_bytes(whole, torch.bfloat16, paged=True) * PAGE_TOKENS
    pages = spec.entry_bytes(whole, torch.bfloat16, paged=False) // max(1, page_bytes)
    return min(max(pages, _FEWEST_PAGES_PER_STATE), _MOST_PAGES_PER_STATE)


def _layout(windows: dict[int, int], depth: int, layers: int) -> PageLayout:
    """Puts up to `depth` layers with the same window into each table."""
    table_windows: list[int] = []
    tables, places = [0] * layers, [0] * layers
    for window in sorted(set(windows.values())):
        for index, layer in enumerate(each for each in windows if windows[each] == window):
            if index % depth == 0:
                table_windows.append(window)
            tables[layer], places[layer] = len(table_windows) - 1, index % depth
    return PageLayout(tuple(table_windows), tuple(tables), tuple(places))
