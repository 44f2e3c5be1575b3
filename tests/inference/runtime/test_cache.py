"""The cache is allocated from what each layer declares, whatever the other layers are like."""

from dataclasses import dataclass, replace

import torch

from graphfence.distributed.group import Group
from graphfence.inference.checkpoints.load import load_shard
from graphfence.inference.checkpoints.seeded.weights import SeededWeights, seeded_spec
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.reference import reference
from graphfence.inference.layers.attention import Attention
from graphfence.inference.layers.base import StateSpec
from graphfence.inference.layers.rope import Rope
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.cache import PagedCache
from graphfence.inference.runtime.modes import Eager
from graphfence.inference.runtime.page_layout import by_window, single_table
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.scheduling.request import Request
from graphfence.inference.scheduling.scheduler import Scheduler

CPU = torch.device("cpu")
MICRO = seeded_spec("random:micro")
FULL = MICRO.layers[0].mixer
SLIDING = replace(FULL, window=8)
WIDE = replace(FULL, head_dim=48, kv_heads=2, rope=Rope(48, (0.5,) * 24))


@dataclass(frozen=True, kw_only=True)
class Recurrent(Attention):
    def state(self, shard, dtype):
        return {"memory": StateSpec(heads=range(2), shape=(3, 5), dtype=torch.int8, paged=False)}


def decoder_of(*mixers):
    spec = replace(MICRO, layers=tuple(replace(MICRO.layers[0], mixer=each) for each in mixers))
    return Decoder(spec, Group(), reference, CPU, torch.float32, deferred=True)


def test_layers_with_other_head_sizes_give_the_same_logits_in_any_layout():
    decoder = decoder_of(SLIDING, WIDE, SLIDING, SLIDING, SLIDING, SLIDING, FULL)
    load_shard(decoder, Weights(decoder.spec, SeededWeights()))
    layouts, logits = (single_table(decoder.spec), by_window(decoder.spec)), []
    assert 8 in layouts[1].windows
    for layout in layouts:
        runner = Runner(decoder, Eager(CPU), keeps_logits=True, layout=layout)
        runner.grow(4)
        scheduler = Scheduler(PAGE_TOKENS, 4, step_tokens=16, windows=layout.windows)
        scheduler.add(0, Request(tuple(range(60)), 2))
        while step := scheduler.plan():
            runner.launch(step.plan)
        logits.append(runner.logits)
    assert logits[0].isfinite().all() and torch.equal(*logits)


def test_state_is_paged_recurrent_or_shared_as_declared():
    borrowing = replace(SLIDING, state_of_layer=1, qk_norm="per_head")
    decoder = decoder_of(Recurrent(**vars(FULL)), SLIDING, WIDE, borrowing)
    cache = PagedCache(decoder, single_table(decoder.spec))
    for pages in (2, 5):
        cache.grow(pages)
        recurrent, sliding, wide, borrower = cache.states
        # Beside the entry for padding and the six of any cache, there is one for every 4 pages.
        assert recurrent["memory"].shape == (7 + pages // 4, 2, 3, 5)
        assert recurrent["memory"].dtype == torch.int8
        assert sliding["keys"].shape == (pages + 1, 4, PAGE_TOKENS, 32)
        assert wide["values"].shape == (pages + 1, 2, PAGE_TOKENS, 48)
        assert borrower["keys"] is sliding["keys"] and sliding["keys"] is not sliding["values"]
    assert sum(cache.page_bytes) == 2 * (4 * 32 + 2 * 48) * PAGE_TOKENS * 4 + -(-2 * 3 * 5 // 4)
    assert cache.fixed_bytes == 7 * 2 * 3 * 5
    # The window limits what a step reads of one layer, and the recurrent state is read once.
    read = decoder.spec.cache_bytes(decoder.shard, torch.float32, context=100)
    assert read == 2 * 3 * 5 + 2 * (8 * 4 * 32 + 100 * 2 * 48) * 4
