"""`--kv-cache-dtype fp8`: marks a model's attention layers, with the checkpoint's own scales."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from graphfence.errors import InputError, one_line
from graphfence.inference.checkpoints.stored import Entry
from graphfence.inference.kernels.attention.ops import UNSCALED, CacheScales
from graphfence.inference.layers.attention import Attention
from graphfence.inference.layers.latent_attention import LatentAttention
from graphfence.inference.models.spec import Spec

KV_CACHE_DTYPES = ("auto", "fp8")
# Where libraries store a layer's scale, after `self_attn.`. `{}` is k or v.
_SCALE_NAMES = ("{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale")


def with_cache_dtype(spec: Spec, kv_cache_dtype: object) -> Spec:
    if kv_cache_dtype not in KV_CACHE_DTYPES:
        raise InputError(
            f"there is no kv_cache_dtype {one_line(repr(kv_cache_dtype))}: use auto or fp8"
        )
    has_latents = any(isinstance(layer.mixer, LatentAttention) for layer in spec.layers)
    if has_latents and kv_cache_dtype == "fp8":
        raise InputError(
            "--kv-cache-dtype fp8 is not supported with latent attention, whose cache is "
            "compressed already: leave it out"
        )
    return spec if kv_cache_dtype == "auto" else _with_scales(spec, lambda *_: UNSCALED)


def with_stored_scales(spec: Spec, entries: Mapping[str, Entry]) -> Spec:
    """Gives each layer that caches in fp8 the scales that the checkpoint has for it, if any."""

    def scales(index: int, attention: Attention) -> CacheScales | None:
        if attention.fp8_cache is None:
            return None
        # A layer that reads another's cache needs the scales with which that was written.
        owner = index if attention.state_of_layer is None else attention.state_of_layer
        prefix = f"model.layers.{owner}.self_attn."
        return CacheScales(_scale(entries, prefix, "k"), _scale(entries, prefix, "v"))

    return _with_scales(spec, scales)


def has_fp8_cache(spec: Spec) -> bool:
    return any(isinstance(each, Attention) and each.fp8_cache for each in spec.sublayers)


def _with_scales(spec: Spec, scales: Callable[[int, Attention], CacheScales | None]) -> Spec:
    layers = [
        replace(layer, mixer=replace(layer.mixer, fp8_cache=scales(index, layer.mixer)))
        if isinstance(layer.mixer, Attention)
        else layer
        for index, layer in enumerate(spec.layers)
    ]
    return replace(spec, layers=tuple(layers))


def _scale(entries: Mapping[str, Entry], prefix: str, kind: str) -> float:
    names = (prefix + name.format(kind) for name in _SCALE_NAMES)
    if (entry := next((entries[name] for name in names if name in entries), None)) is None:
        return 1.0
    remedy = "leave out --kv-cache-dtype"
    if (count := math.prod(entry.shape)) != 1:
        raise InputError(f"{entry.name} has {count} scales, and only one is supported: {remedy}")
    scale = float(entry.read(tuple(range(size) for size in entry.shape)))
    if not 0 < scale < math.inf:
        raise InputError(f"{entry.name} is {scale}, but a scale must be positive: {remedy}")
    return scale
