"""Tries a transformers model on a few tokens, whole and then sharded, on one rank alone.

A plan says nothing of the code between its layers, which may count heads or mix them. So the
layers of the plan are made to answer with noise, the same in both runs, and each must then be given
the same input in both, or its part of it. Noise shows what small weights would hide, and with no
sum over the ranks there is no rounding to allow for, and no rank to wait for.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from graphfence.errors import InputError, one_line
from graphfence.sharding.experts import expert_shards
from graphfence.sharding.layers import ColumnParallelLinear, RowParallelLinear

_TOKENS = 7
# The name of a model's KV cache depends on the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values")


@dataclass(frozen=True, slots=True)
class LayerCall:
    args: tuple
    kwargs: dict[str, Any]
    output: Tensor

    @property
    def input(self) -> Tensor:
        return (*self.args, *self.kwargs.values())[0]


class Trial:
    """The run of the whole model, to which the sharded one is then compared."""

    def __init__(self, model: Any, names: list[str]) -> None:
        self._model = model
        self.calls: dict[str, list[LayerCall]] = defaultdict(list)
        self._noise = torch.Generator().manual_seed(0)
        try:
            with self._standing_in(names, self._record), torch.no_grad():
                self._outputs = self._run()
        except Exception as error:
            raise InputError(f"it cannot be tried on input_ids ({_said(error)})") from error

    def compare(self, names: list[str]) -> None:
        """Raises if the model, now sharded, does not compute what the whole model did."""
        try:
            with self._replaying(names, lambda _, output: output.clone()), torch.no_grad():
                outputs = self._run()
        except InputError:
            raise
        except Exception as error:
            place = _innermost_layer(self._model, error)
            raise InputError(f"{place} does not run on its shards ({_said(error)})") from error
        if not all(map(_agree, outputs, self._outputs)):
            raise InputError("its output is not the whole model's")

    def compare_experts(self, name: str, ranks: int) -> None:
        experts, call = self._model.get_submodule(name), self.calls[name][0]

        def output(weights: dict[str, Tensor]) -> Tensor:
            return functional_call(experts, weights, call.args, call.kwargs)

        try:
            with self._standing_in([], self._record), torch.no_grad():
                whole = output({})
                total = sum(output(expert_shards(experts, r, ranks)).float() for r in range(ranks))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"these experts do not run on shards ({_said(error)})") from error
        if not _agree(total, whole):
            raise InputError("these experts' shards do not add up to their output")

    def shared_sources(self, names: list[str], rows: list[str]) -> list[Tensor | str]:
        """Finds the unsharded values that feed `rows` with no sum of their gradients on the way.

        Each is a parameter, or the name of a layer for its output.
        """
        leaves: dict[Tensor, str] = {}
        inputs: list[Tensor] = []

        def tracked(name: str, output: Tensor) -> Tensor:
            leaf = output.clone().requires_grad_()
            leaves[leaf] = name
            return leaf.clone()

        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self._replaying(names, tracked))
            for parameter in self._model.parameters():
                if parameter.is_floating_point() and not parameter.requires_grad:
                    stack.callback(parameter.requires_grad_().requires_grad_, False)
            for row in map(self._model.get_submodule, rows):
                stack.enter_context(row.register_forward_pre_hook(lambda _, x: inputs.append(x[0])))
            self._run(steps=1)
        return [leaves.get(leaf, leaf) for leaf in _leaves(inputs)]

    def _run(self, steps: int = 2) -> list[Tensor]:
        """Runs a prompt, and then decodes one more token with the KV cache."""
        model, outputs = self._model, []
        table = model.get_input_embeddings().weight
        tokens = torch.arange(3, 3 + _TOKENS, device=table.device)[None]
        inputs, name = {"input_ids": tokens}, "input_ids"
        if model.config.is_encoder_decoder:
            name = "decoder_input_ids"
            inputs[name] = tokens
        for _ in range(steps):
            result = model(**inputs, use_cache=True, return_dict=True)
            outputs.append(result[0])
            if not (cache := {key: each for key, each in result.items() if key in _CACHE_NAMES}):
                break
            inputs |= {name: tokens[:, :1], **cache}
        return outputs

    def _record(self, name: str, layer: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        like = type(layer).forward(layer, *args, **kwargs)
        noise = torch.randn(like.shape, generator=self._noise, device="cpu")
        # With uniform noise, a norm over one rank's features would be too close to the true norm.
        ramp = torch.linspace(0.5, 1.5, like.shape[-1], device="cpu")
        output = ((noise + 0.5) * ramp).to(like)
        kept = tuple(each.clone() if isinstance(each, Tensor) else each for each in args)
        self.calls[name].append(LayerCall(kept, kwargs, output))
        return output.clone()

    @contextmanager
    def _replaying(self, names: list[str], give: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
        calls = {name: iter(self.calls[name]) for name in names}

        def replay(name: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
            call = next(calls[name])
            wanted, output = call.input, call.output
            if isinstance(layer, RowParallelLinear):
                wanted = wanted[..., layer.part.start : layer.part.stop]
            elif isinstance(layer, ColumnParallelLinear) and not layer.widths:
                output = torch.cat([output[..., p.start : p.stop] for p in layer.parts], dim=-1)
            if not _agree(LayerCall(args, kwargs, output).input, wanted):
                raise InputError(
                    f"{name} is not given its part of what the whole layer is given: the code "
                    "before it mixes features or heads that are on different ranks"
                )
            return give(name, output)

        with self._standing_in(names, replay):
            yield

    @contextmanager
    def _standing_in(self, names: list[str], forward: Callable[..., Tensor]) -> Iterator[None]:
        """Leaves the model's mode and the random state as they were."""
        device = next(self._model.parameters()).device
        with ExitStack() as stack:
            devices = [device] if device.type == "cuda" else []
            stack.enter_context(torch.random.fork_rng(devices))
            for layer in self._model.modules():
                stack.callback(setattr, layer, "training", layer.training)
                layer.training = False
            for name in names:
                layer = self._model.get_submodule(name)
                vars(layer)["forward"] = partial(forward, name, layer)
                stack.callback(vars(layer).pop, "forward", None)
            yield


@torch.no_grad()
def _agree(got: Any, wanted: Tensor) -> bool:
    if not isinstance(got, Tensor) or got.shape != wanted.shape:
        return False
    if not wanted.is_floating_point():
        return torch.equal(got, wanted)
    # A kernel may sum in another order for another shape. Masked logits are infinite in both.
    tolerance = max(1e-4, 2 * torch.finfo(wanted.dtype).eps)
    error = torch.where(got == wanted, 0, got.float() - wanted.float()).norm()
    return bool(error <= tolerance * wanted.float().nan_to_num(0, 0, 0).norm())


def _leaves(values: list[Tensor]) -> Iterator[Tensor]:
    """The leaves that a backward pass from `values` reaches without a sum over the ranks."""
    nodes: list[Any] = [value.grad_fn for value in values]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) in seen or node.name() == "_FanOutBackward":
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        nodes += [following for following, _ in node.next_functions]


def _innermost_layer(model: nn.Module, error: Exception) -> str:
    names: Mapping[int, str] = {id(layer): name for name, layer in model.named_modules()}
    place, frames = "", error.__traceback__
    while frames:
        place = names.get(id(frames.tb_frame.f_locals.get("self")), place)
        frames = frames.tb_next
    return place or "it"


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)}"
