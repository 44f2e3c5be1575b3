"""Which page table each layer goes by, and in which tensor its pages lie."""

from collections import Counter
from dataclasses import dataclass

from graphfence.inference.models.spec import Spec

# Each costs a step one small kernel.
_MOST_TABLES = 8
# A layout is chosen for sequences that are so many windows long.
_WINDOWS = 4


@dataclass(frozen=True, slots=True)
class PageLayout:
    """A page holds one table's layers, each in a tensor of its own. All tables share the tensors.

    A table whose window is not 0 gives back the pages that it has passed. Those with 0 come first.
    """

    windows: tuple[int, ...]
    # For each layer.
    tables: tuple[int, ...]
    tensors: tuple[int, ...]


def whole_pages(spec: Spec) -> PageLayout:
    """One table, which keeps all."""
    return PageLayout((0,), (0,) * len(spec.layers), tuple(range(len(spec.layers))))


def by_window(spec: Spec) -> PageLayout:
    """The layout that takes the least memory, though a window's last table may not be full."""
    own = [layer.window if layer.window < spec.context else 0 for layer in spec.layers]
    counts, length = Counter(own), _WINDOWS * max(own)

    def windows(depth: int) -> list[int]:
        return [window for window in sorted(counts) for _ in range(0, counts[window], depth)]

    def tokens(depth: int) -> int:
        return depth * sum(window or length for window in windows(depth))

    depths = [depth for depth in range(len(own), 0, -1) if len(windows(depth)) <= _MOST_TABLES]
    depth = min(depths, key=tokens, default=0)
    if not depth or tokens(depth) >= len(own) * length:
        return whole_pages(spec)
    places = [divmod(own[:layer].count(window), depth) for layer, window in enumerate(own)]
    firsts = map(windows(depth).index, own)
    tables = (first + table for first, (table, _) in zip(firsts, places, strict=True))
    return PageLayout(tuple(windows(depth)), tuple(tables), tuple(tensor for _, tensor in places))
