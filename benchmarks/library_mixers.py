"""The attention and delta net cases of `library_kernels.py`."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from library_timing import DEVICE, DTYPE, EPS, Side, compare, copies_for, integers, random
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphfence.inference.kernels.attention.attend import attend
from graphfence.inference.kernels.batch import MAX_SPLITS, PAGE_TOKENS, QUERY_BLOCK_TOKENS, Batch
from graphfence.inference.kernels.recurrent.arguments import (
    DeltaNetState,
    DeltaNetWeights,
    ring_width,
)
from graphfence.inference.kernels.recurrent.tuned import delta_rule
from graphfence.inference.scheduling.plan import MOST_SNAPSHOTS

PROMPT, HEAD_WIDTH = 2048, 128
# The attention of `random:8b`.
HEADS, KV_HEADS = 32, 8
PREFIXES, DECODE_BATCHES, DECODE_CONTEXT = (0, 30_720), (64, 256), 512
# The delta net of `random:qwen3.5-9b`.
KEY_HEADS, VALUE_HEADS, TAPS = 16, 32, 4
DELTA_BATCHES = (1, 256)
# The widths of its queries, keys and values. The output gates that follow are as wide as the last.
CHANNELS = tuple(heads * HEAD_WIDTH for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS))

# The keys and values of attention, and the two projections that a delta net takes.
Cache = Projections = tuple[Tensor, Tensor]


def batch_of(*, sequences: int, cached: int, new: int) -> Batch:
    """Decodes if `new` is 1, and otherwise one sequence's chunk. The pages are shuffled."""
    pages = -(-(cached + new) // PAGE_TOKENS)
    shuffled = torch.randperm(sequences * pages, generator=torch.Generator().manual_seed(0)) + 1
    table = F.pad(shuffled.view(sequences, pages), (0, 0, 1, 0))
    slots = torch.arange(1, sequences + 1).repeat_interleave(new)
    positions = torch.arange(cached, cached + new).repeat(sequences)
    starts = range(0, new, QUERY_BLOCK_TOKENS)
    blocks = [n for start in starts for n in (start, min(QUERY_BLOCK_TOKENS, new - start))]
    rows = table[slots, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    return Batch(
        tokens=integers(torch.zeros_like(slots)),
        positions=integers(positions),
        slots=integers(slots),
        rows=integers(rows),
        layout=integers([sequences, 0, 0, 0] if new == 1 else [0, len(starts), *blocks]),
        page_table=integers(table),
        arrivals=integers([0] * MAX_SPLITS * HEADS),
        first_pages=integers(table[1]),
    )


def cudnn_prefill(*, queries: Tensor, caches: Sequence[Cache], batch: Batch) -> Side:
    """cuDNN gets contiguous keys and values, which are gathered from the pages beforehand.

    PyTorch gives cuDNN only the upper-left causal mask. So after a prefix there are two calls: one
    to the prefix with no mask, and a causal one to the new tokens. They compute the same scores as
    one call with a lower-right mask would. Merging their results is not timed.
    """
    query, pages = queries.transpose(0, 1)[None], batch.page_table[1].long()
    cached = len(pages) * PAGE_TOKENS - len(queries)

    def gathered(cache: Cache, span: slice) -> list[Tensor]:
        whole = (each[pages].transpose(0, 1).flatten(1, 2) for each in cache)
        return [each[None, :, span].contiguous() for each in whole]

    def one_call(new: list[Tensor]) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(query, *new, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    def two_calls(old: list[Tensor], new: list[Tensor]) -> list[tuple[Tensor, ...]]:
        op = torch.ops.aten._scaled_dot_product_cudnn_attention
        return [
            op(query, *pair, attn_bias=None, compute_log_sumexp=True, is_causal=causal)[:2]
            for pair, causal in ((old, False), (new, True))
        ]

    def merged(parts: list[tuple[Tensor, ...]]) -> Tensor:
        outputs, log_sums = (torch.stack(each).float() for each in zip(*parts, strict=True))
        shares = log_sums.reshape(*outputs.shape[:-1], 1).softmax(0)
        return (outputs * shares).sum(0).transpose(1, 2)

    old, new = slice(cached), slice(cached, None)
    if not cached:
        return Side(calls=[partial(one_call, new=gathered(cache, new)) for cache in caches])
    calls = [
        partial(two_calls, old=gathered(each, old), new=gathered(each, new)) for each in caches
    ]
    return Side(calls=calls, result=merged)


def flashinfer_decode(*, queries: Tensor, caches: Sequence[Cache], batch: Batch) -> Side:
    """FlashInfer reads our pages in place, on tensor cores. Its planning is not timed."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=DEVICE)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, kv_layout="HND", use_tensor_cores=True)
    table = batch.page_table[1:]
    wrapper.plan(
        indptr=integers(torch.arange(len(table) + 1) * table.shape[1]),
        indices=table.flatten().clone(),
        last_page_len=batch.positions % PAGE_TOKENS + 1,
        num_qo_heads=HEADS,
        num_kv_heads=KV_HEADS,
        head_dim=HEAD_WIDTH,
        page_size=PAGE_TOKENS,
        q_data_type=DTYPE,
        kv_data_type=DTYPE,
    )
    return Side(calls=[partial(wrapper.run, queries, cache) for cache in caches])


def compare_attention(case: str, *, sequences: int, cached: int, new: int) -> None:
    batch = batch_of(sequences=sequences, cached=cached, new=new)
    shape = batch.page_table[1:].numel() + 1, KV_HEADS, PAGE_TOKENS, HEAD_WIDTH
    copies = copies_for(2 * torch.Size(shape).numel() * DTYPE.itemsize)
    caches = [(random(*shape), random(*shape)) for _ in range(copies)]
    queries = random(sequences * new, HEADS, HEAD_WIDTH)
    ours = partial(
        attend, batch=batch, scale=HEAD_WIDTH**-0.5, window=0, group=HEADS // KV_HEADS, skipped=0
    )
    if new == 1:
        name, library = "FlashInfer", flashinfer_decode
    else:
        name, library = "cuDNN, two calls, merge not timed" if cached else "cuDNN", cudnn_prefill
    compare(
        case,
        ours=Side(calls=[partial(ours, queries, keys=k, values=v) for k, v in caches]),
        libraries={name: partial(library, queries=queries, caches=caches, batch=batch)},
    )


def attention() -> None:
    for cached in PREFIXES:
        compare_attention(
            f"attention, {PROMPT} after {cached}", sequences=1, cached=cached, new=PROMPT
        )
    for size in DECODE_BATCHES:
        compare_attention(
            f"attention, {size} decodes", sequences=size, cached=DECODE_CONTEXT - 1, new=1
        )


def our_delta(*, inputs: Sequence[Projections], weights: DeltaNetWeights) -> Side:
    """Decodes advance by a position in each pass, so each replays one token, as in a step."""
    sequences, new, _ = inputs[0][0].shape
    batch, entries = batch_of(sequences=sequences, cached=0, new=new), sequences + 1
    table = integers([[(slot, slot), *[(0, 0)] * MOST_SNAPSHOTS] for slot in range(entries)])
    zeros = partial(torch.zeros, device=DEVICE)

    def call_on(projected: Tensor, gates: Tensor) -> partial[Tensor]:
        state = DeltaNetState(
            memory=zeros(entries, VALUE_HEADS, HEAD_WIDTH, HEAD_WIDTH),
            lengths=zeros(entries, VALUE_HEADS, dtype=torch.int32),
            inputs=zeros(entries, VALUE_HEADS, TAPS, ring_width(HEAD_WIDTH, HEAD_WIDTH)),
            table=table,
        )
        return partial(
            delta_rule,
            projected=projected.flatten(0, 1).float(),
            gates=gates.flatten(0, 1).float(),
            **state._asdict(),
            weights=list(weights),
            slots=batch.slots,
            positions=batch.positions,
            layout=batch.layout,
            group=VALUE_HEADS // KEY_HEADS,
            skipped=0,
            eps=EPS,
            exact=False,
        )

    calls = [call_on(projected, gates) for projected, gates in inputs]
    if new > 1:
        return Side(calls=calls)
    batch.positions.fill_(-1)
    return Side(calls=calls, advance=partial(batch.positions.add_, 1))


def fla_delta(
    *, inputs: Sequence[Projections], weights: DeltaNetWeights, values_first: bool
) -> Side:
    """The convolution, delta rule and gated norm. They read bfloat16 where ours reads float32."""
    from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

    sequences, new, _ = inputs[0][0].shape
    # The delta rule needs contiguous queries, keys and values. So each has a convolution of its
    # own, unless there is only one token.
    widths = CHANNELS if sequences * new > 1 else (sum(CHANNELS),)
    filters = weights.convolution[:, 0].split(widths)
    convolve = partial(causal_conv1d, output_final_state=True)
    rule = partial(chunk_gated_delta_rule, use_gate_in_kernel=True, output_final_state=True)

    def call_on(projected: Tensor, gates: Tensor) -> partial[Tensor]:
        *parts, output_gates = projected.split([*widths, CHANNELS[-1]], dim=2)
        strengths, decays = (each.contiguous() for each in gates.chunk(2, dim=2))
        convolutions, own_rule = [convolve] * len(widths), rule
        if new == 1:
            histories = (projected.new_zeros((sequences, width, TAPS)) for width in widths)
            convolutions = [partial(causal_conv1d_update, cache=each) for each in histories]
            memory = torch.zeros(sequences, VALUE_HEADS, HEAD_WIDTH, HEAD_WIDTH, device=DEVICE)
            own_rule = partial(
                fused_recurrent_gated_delta_rule_fwd, initial_state=memory, inplace_final_state=True
            )
        steps = [
            partial(convolution, x=part, weight=taps, activation="silu")
            for convolution, part, taps in zip(convolutions, parts, filters, strict=True)
        ]
        own_rule = partial(own_rule, g=decays, beta=strengths)
        return partial(run, convolutions=steps, rule=own_rule, gates=output_gates.contiguous())

    def run(convolutions: list[partial], rule: partial, gates: Tensor) -> Tensor:
        parts = [convolution()[0] for convolution in convolutions]
        parts = parts if len(parts) > 1 else parts[0].split(CHANNELS, dim=2)
        queries, keys, values = (each.unflatten(2, (-1, HEAD_WIDTH)) for each in parts)
        mixed, _ = rule(
            q=queries,
            k=keys,
            v=values,
            A_log=weights.log_rates,
            dt_bias=weights.step_bias,
            scale=HEAD_WIDTH**-0.5,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_v_first=values_first,
        )
        return rms_norm_gated(mixed, gates.view_as(mixed), weights.head_norm, bias=None, eps=EPS)

    return Side(calls=[call_on(projected, gates) for projected, gates in inputs])


def compare_delta(case: str, *, sequences: int, new: int) -> None:
    weights = DeltaNetWeights(
        convolution=random(sum(CHANNELS), 1, TAPS, scale=0.5),
        log_rates=torch.linspace(-5, 0, VALUE_HEADS, device=DEVICE),
        step_bias=random(VALUE_HEADS).float(),
        head_norm=random(HEAD_WIDTH),
    )
    width = sum(CHANNELS) + CHANNELS[-1]
    copies = copies_for(sequences * (4 * VALUE_HEADS * HEAD_WIDTH**2 + 2 * new * width))
    inputs = [
        (random(sequences, new, width), random(sequences, new, 2 * VALUE_HEADS))
        for _ in range(copies)
    ]
    fla = partial(fla_delta, inputs=inputs, weights=weights)
    libraries = {"fla": partial(fla, values_first=False)}
    if new == 1:
        libraries["fla, transposed state"] = partial(fla, values_first=True)
    compare(case, ours=our_delta(inputs=inputs, weights=weights), libraries=libraries)


def delta() -> None:
    compare_delta(f"delta net, prompt of {PROMPT}", sequences=1, new=PROMPT)
    for size in DELTA_BATCHES:
        compare_delta(f"delta net, decodes at batch {size}", sequences=size, new=1)
