"""`parallelize` with no plan: shards a transformers model by its `tp_plan`, if a trial agrees."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from graphfence.distributed.group import Group
from graphfence.errors import GraphfenceError, InputError, one_line
from graphfence.sharding.embeddings import is_scaled, shard_table, why_whole
from graphfence.sharding.experts import split_experts
from graphfence.sharding.gradients import fan_out
from graphfence.sharding.heads import Heads, heads_of
from graphfence.sharding.layers import RowParallelLinear
from graphfence.sharding.replicas import first_refusal
from graphfence.sharding.shards import Rule, Sharded, check_replaceable, part_of, shard_of
from graphfence.sharding.ties import keep_ties
from graphfence.sharding.tp_plan import experts_of_ep_plan, read_tp_plan
from graphfence.sharding.trial import Trial

# The styles whose input and output are whole, so that such a layer can also stay as it is.
_CLOSED = {"gather", "split", "vocabulary"}


def shard_by_own_plan(model: nn.Module, group: ProcessGroup | None) -> None:
    """Shards the model in place. Either all ranks succeed, or all raise the same error."""
    ranks = Group.of(group)
    with ExitStack() as undo:
        refusal = None
        try:
            sharding = _Sharding(model, ranks, undo)
            sharding.attempt()
        except InputError as error:
            refusal = error
        if reason := first_refusal(str(refusal or ""), group):
            raise InputError(
                f"{type(model).__name__} cannot be sharded with no plan: {reason}. "
                "Give parallelize a plan"
            ) from refusal and refusal.__cause__
        undo.pop_all()
    sharding.finish()


class _Sharding:
    """Shards one model in two phases: `attempt`, which `undo` can revert, and then `finish`."""

    def __init__(self, model: nn.Module, group: Group, undo: ExitStack) -> None:
        self.made: dict[nn.Module, Sharded] = {}
        self._model, self._group, self._undo = model, group, undo
        self._styles = read_tp_plan(model)
        self._layers = dict(model.named_modules(remove_duplicate=False))
        self._left_whole: dict[str, list[str]] = defaultdict(list)
        self._total = sum(each.numel() for each in model.parameters())
        self._sharded: dict[int, int] = {}

    def attempt(self) -> None:
        if any(each.is_meta for each in self._model.parameters()):
            raise InputError("it is tried before it is sharded, so it needs real weights")
        styles = self._styles
        # The tp_plan does not ask for these, so they may stay whole.
        optional = [name for name in experts_of_ep_plan(self._model) if name not in styles]
        styles |= dict.fromkeys(optional, "experts")
        self._choose_embeddings()
        for name in self._named_layers():
            with _about(name):
                self._check(name)
        trial = Trial(self._model, stood_in := self._named_layers())
        self._drop_unreached(trial)
        for name in self._of_style("experts"):
            try:
                trial.compare_experts(name, self._group.size)
            except InputError as error:
                if name not in optional:
                    raise InputError(f"{name}: {error}") from error.__cause__
                self._leave_whole(name, str(error))
        blocks = defaultdict(list)
        for name in styles:
            blocks[name.rpartition(".")[0]].append(name)
        for path, names in blocks.items():
            self._shard_block(path, names)
        keep_ties(self._model, self.made)
        trial.compare(stood_in)
        self._partial, self._untrainable = self._partial_gradients(trial, stood_in)

    def finish(self) -> None:
        """Makes the changes that cannot be undone. Experts are split one layer at a time."""
        for experts in dict.fromkeys(self._layers[name] for name in self._of_style("experts")):
            self._sharded[id(experts)] = sum(each.numel() for each in experts.parameters())
            split_experts(experts, self._group)
        for parameter in self._partial:
            trained = parameter.requires_grad
            parameter.requires_grad_().register_hook(self._group.sum)
            parameter.requires_grad_(trained)
        for shard in self.made.values():
            if self._untrainable and isinstance(shard, RowParallelLinear):
                shard.register_forward_hook(partial(_refuse_backward, self._untrainable))
        for reason, names in self._left_whole.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            warnings.warn(f"left whole on every rank: {names[0]}{more} ({reason})", stacklevel=4)
        if (share := sum(self._sharded.values()) / self._total) < 0.5:
            message = f"this model's tp_plan shards only {share:.0%} of its parameters"
            warnings.warn(message, stacklevel=4)

    def _of_style(self, *styles: str) -> list[str]:
        return [name for name, style in self._styles.items() if style in styles]

    def _named_layers(self) -> list[str]:
        return [name for name in self._styles if name in self._layers]

    def _owner(self, name: str) -> nn.Module:
        return self._layers[name.rpartition(".")[0]]

    def _leave_whole(self, name: str, reason: str) -> None:
        if self._styles.pop(name, None):
            self._left_whole[reason].append(name)

    def _choose_embeddings(self) -> None:
        """Layers that share a weight are sharded alike, or stay whole together."""
        sharing = defaultdict(list)
        for name, layer in self._layers.items():
            if isinstance(layer, nn.Embedding | nn.Linear):
                sharing[id(layer.weight)].append(name)
        for names in sharing.values():
            tables = [name for name in names if isinstance(self._layers[name], nn.Embedding)]
            styles = {self._styles.get(name) for name in names if name not in tables}
            planned = {self._styles.get(name) for name in names} - {None}
            if not tables or not planned or not planned <= _CLOSED:
                continue
            reason = next(filter(None, (why_whole(self._model, name) for name in tables)), None)
            if not styles <= {"gather"}:
                reason = "its weight is tied to a layer that is not sharded alike"
            if reason:
                for name in names:
                    self._leave_whole(name, reason)
            else:
                self._styles |= dict.fromkeys(tables, "vocabulary")

    def _check(self, name: str) -> None:
        layer, style = self._layers[name], self._styles[name]
        if "forward" in vars(layer):
            raise InputError("its forward was replaced, as by a device_map, and that would be lost")
        if style != "experts":
            check_replaceable(layer, self._owner(name), style, scaled=is_scaled(layer))

    def _drop_unreached(self, trial: Trial) -> None:
        reached = {name.rpartition(".")[0] for name, calls in trial.calls.items() if calls}
        for name, style in list(self._styles.items()):
            alone = style in _CLOSED or style == "experts"
            if not (trial.calls[name] if alone else name.rpartition(".")[0] in reached):
                self._leave_whole(name, "text does not pass through it, so it cannot be tried")

    def _shard_block(self, path: str, names: list[str]) -> None:
        block, heads = self._layers[path], None
        # The last, since attention may have another row layer before its output projection.
        rows = [name for name in self._layers if name in names and self._styles[name] == "row"]
        if rows and isinstance(last := self._layers[rows[-1]], nn.Linear):
            with _about(path):
                heads = heads_of(block, last.in_features, self._group)
        joined = any(row.startswith(f"{path}.".lstrip(".")) for row in self._of_style("row"))
        for name in names:
            with _about(name):
                if self._styles[name] in ("column", "packed") and not joined:
                    # Its features might matter only past the trial's few tokens, as an indexer's.
                    raise InputError("no rowwise layer beside it takes its features")
                if name in self._layers:
                    self._shard_layer(name, heads)
                else:
                    self._shard_parameter(name, heads)
        for counter, count in heads.counters().items() if heads else ():
            if type(vars(block).get(counter)) is int:
                self._set(block, counter, count)

    def _shard_layer(self, name: str, heads: Heads | None) -> None:
        style, group, attribute = self._styles[name], self._group, name.rpartition(".")[2]
        whole: Any = self._layers[name]
        if style == "experts":
            return
        ours = {"split": "row", "packed": "column"}.get(style, style)
        count, held = (heads.count, heads.held) if heads and style not in _CLOSED else (None, None)
        if heads and style == "column" and attribute in ("k_proj", "v_proj"):
            count, held = heads.kv_count, heads.kv_held
            if count < group.size:
                # Several ranks need each KV head. Whole, its weights also train as one.
                part = part_of(whole.out_features, Rule(ours, count, held=held), group)
                self._undo.enter_context(whole.register_forward_hook(partial(_keep, part, group)))
                return
        if whole not in self.made:
            rule = Rule(ours, count, 2 if style == "packed" else 1, held)
            shard = (shard_table if style == "vocabulary" else shard_of)(whole, rule, group)
            self.made[whole] = shard
            self._sharded[id(whole.weight)] = whole.weight.numel()
            if style == "split":
                shard.register_forward_pre_hook(partial(_take_part, group))
        self._set(self._owner(name), attribute, self.made[whole])

    def _shard_parameter(self, name: str, heads: Heads | None) -> None:
        whole = self._model.get_parameter(name)
        if not heads or self._styles[name] != "column" or whole.ndim != 1:
            raise InputError("of single parameters, only attention's vectors by head are sharded")
        part = part_of(len(whole), Rule("column", heads.count, held=heads.held), self._group)
        shard = nn.Parameter(whole.detach()[part.start : part.stop].clone(), whole.requires_grad)
        self._set(self._owner(name), name.rpartition(".")[2], shard)

    def _set(self, owner: nn.Module, attribute: str, value: object) -> None:
        self._undo.callback(setattr, owner, attribute, getattr(owner, attribute))
        setattr(owner, attribute, value)

    def _partial_gradients(self, trial: Trial, stood_in: list[str]) -> tuple[list[Tensor], str]:
        """Finds the parameters whose gradients must be summed over the ranks.

        An example is a norm that sees only this rank's heads. The second result is empty, or the
        reason why even those sums would not make training right.
        """
        if self._group.size == 1:
            return [], ""
        try:
            sources = trial.shared_sources(stood_in, self._of_style("row"))
        except Exception as error:
            return [], f"it could not be tried with gradients ({one_line(error)})"
        local = self._of_style("column", "packed")
        blocks = {self._owner(name) for name in self._of_style("row")}
        inside = {parameter for block in blocks for parameter in block.parameters()}
        names: dict[Tensor, str] = {each: name for name, each in self._model.named_parameters()}
        found = []
        for source in sources:
            name = source if isinstance(source, str) else names.get(source, "a tensor")
            if name in local:
                continue
            if isinstance(source, str) or source not in inside:
                return [], f"each rank has only a part of the gradient for {name}"
            found.append(source)
        return found, ""


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _keep(part: range, group: Group, _: nn.Module, __: tuple, output: Tensor) -> Tensor:
    return fan_out(output, group)[..., part.start : part.stop].contiguous()


def _take_part(group: Group, layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return fan_out(inputs[0], group)[..., layer.part.start : layer.part.stop]


def _refuse_backward(reason: str, _: nn.Module, __: tuple, output: Tensor) -> None:
    def refuse(_: Tensor) -> None:
        raise GraphfenceError(f"sharded with no plan, this model cannot be trained: {reason}")

    if output.requires_grad:
        output.register_hook(refuse)
