"""One model's two passes on a rank, as a mode runs them."""

from torch import Tensor

from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime import steps
from graphfence.inference.runtime.buffers import Buffers
from graphfence.inference.runtime.cache import PagedCache
from graphfence.inference.runtime.modes import Eager, Function
from graphfence.inference.runtime.slots import Adjustments, Slots
from graphfence.inference.runtime.steps import SamplingFlags


class Passes:
    """They work on what the `buffers` hold."""

    def __init__(self, decoder: Decoder, mode: Eager, slots: Slots, cache: PagedCache) -> None:
        self.decoder, self.cache, self._mode, self._slots = decoder, cache, mode, slots
        self.buffers = Buffers(decoder, mode.adopt, len(cache.tables))
        self._forward = mode.compile(steps.forward)
        self._choosers: dict[SamplingFlags, Function] = {}

    def forward(self, size: int, reach: int) -> Tensor:
        given, cache = self.buffers.given(size, reach), self.cache
        pages = cache.tables, cache.table_of_layer, cache.history
        return self._forward(self.decoder, given, self._slots, cache.states, *pages)

    def choose(
        self, hidden: Tensor, needs: SamplingFlags, adjustments: Adjustments | None
    ) -> Tensor:
        if needs not in self._choosers:
            self._choosers[needs] = self._mode.compile(steps.choose)
        self._mode.vary(hidden, 0)
        rows = self.buffers.choosing(len(hidden))
        return self._choosers[needs](self.decoder, hidden, rows, self._slots, adjustments, needs)
