"""Computes a model's reference on one rank in plain PyTorch, and checks it with transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import safetensors.torch
import torch
from torch import Tensor

from graphfence.distributed.group import Group
from graphfence.errors import InputError, one_line
from graphfence.inference.checkpoints.load import load_shard
from graphfence.inference.checkpoints.pretrained import NoReference, Origin, load_pretrained
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.reference import reference
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.build import load_decoder
from graphfence.inference.runtime.job import Place
from graphfence.inference.runtime.memory import require_memory
from graphfence.inference.runtime.options import Options
from graphfence.parity.compare import (
    Observation,
    Reference,
    is_half,
    reference_for,
    relative_error,
    rounded_reference,
)
from graphfence.parity.decoder_subject import CALLS, DecoderSubject, sequences
from graphfence.parity.gathering import Party, gathered
from graphfence.parity.results import Outcome, Run, not_run
from graphfence.parity.trial import observe_safely


@dataclass(frozen=True, slots=True)
class OneRank:
    """The reference, on the CPU for sending to other ranks, and its check by transformers."""

    results: Reference
    layers: Reference
    outcome: Outcome


def run_one_rank(
    weights: Weights, device: torch.device, dtype: torch.dtype, origin: Origin | None
) -> OneRank:
    """With the `origin` of a real checkpoint, also compares this run with transformers'."""
    values, layers = _observe(weights, device, dtype)
    exact_values, exact_layers, outcome = None, None, Outcome()
    if is_half(dtype):
        try:
            exact_values, exact_layers = _observe(weights, device, torch.float32)
        except (InputError, torch.OutOfMemoryError):
            note = f"tolerances follow {dtype} alone, as the model does not fit in float32"
            outcome = Outcome(notes=(note,))
    results = reference_for(values, dtype, exact_values)
    if origin is not None:
        finest = torch.float32 if exact_values else dtype
        ours = reference_for(exact_values or values, finest, None)
        try:
            theirs = _transformers(origin, weights, device, finest)
        except Exception as error:  # transformers and peft refuse with errors of many classes
            excuse = error.reason if isinstance(error, NoReference) else None
            reason = excuse or "transformers failed"
            outcome += not_run(["transformers"], [1], reason, excused=bool(excuse))
            note = f"the comparison with transformers did not run: {one_line(error)}"
            outcome += Outcome(notes=(note,))
        else:
            outcome += _against(ours, "transformers", theirs)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return OneRank(results, reference_for(layers, dtype, exact_layers), outcome)


def run_rounded(
    plain: OneRank, weights: Weights, device: torch.device, dtype: torch.dtype
) -> OneRank:
    """Makes the reference a run that rounds its activations or its KV cache to fp8.

    That rounding turns a difference in the last bits into a whole step of fp8. So the tolerance
    follows the error that it causes, which is measured against the `plain` run.
    """
    values, layers = _observe(weights, device, dtype)
    results = rounded_reference(values, dtype, plain.results)
    return OneRank(results, rounded_reference(layers, dtype, plain.layers), plain.outcome)


def run_exactly(plain: OneRank, weights: Weights, options: Options, place: Place) -> OneRank:
    """Makes one rank in exact mode the reference, with no tolerance, and checks it by `plain`."""
    decoder = load_decoder(weights, options, Place(Group(), place.device))
    seen = observe_safely(DecoderSubject(decoder), with_layers=True, one_stream=True)
    values, layers = (
        Reference(_on_cpu(each), {name: 0.0 for call in each for name in call}) for each in seen
    )
    logits = [each["logits"] for each in values.values]
    return OneRank(values, layers, plain.outcome + _against(plain.results, "reference", logits))


def from_first_rank(own: OneRank | None, party: Party) -> OneRank:
    """Sends rank 0's reference to every rank."""
    return OneRank(
        _reference_from_first_rank(own.results if own else Reference([], {}), party),
        _reference_from_first_rank(own.layers if own else Reference([], {}), party),
        gathered(own.outcome if own else Outcome(), party)[0],
    )


def _reference_from_first_rank(own: Reference, party: Party) -> Reference:
    # The names are sent separately, because safetensors loses their order, which is the layers'.
    names, tolerances = gathered(
        (tuple(map(tuple, own.values)), tuple(own.tolerances.items())), party
    )[0]
    tensors = {
        f"{call}/{name}": value.contiguous()
        for call, seen in enumerate(own.values)
        for name, value in seen.items()
    }
    tensors = safetensors.torch.load(party.gather(safetensors.torch.save(tensors))[0])
    values = [{name: tensors[f"{call}/{name}"] for name in each} for call, each in enumerate(names)]
    return Reference(values, dict(tolerances))


def _observe(
    weights: Weights, device: torch.device, dtype: torch.dtype
) -> tuple[list[Observation], list[Observation]]:
    require_memory(weights, 1, device, dtype)
    decoder = Decoder(weights.spec, Group(), reference, device, dtype, deferred=True)
    load_shard(decoder, weights)
    values, layers = observe_safely(DecoderSubject(decoder), with_layers=True, one_stream=True)
    return _on_cpu(values), _on_cpu(layers)


def _on_cpu(observations: Sequence[Observation]) -> list[Observation]:
    return [{name: value.cpu() for name, value in each.items()} for each in observations]


@torch.no_grad()
def _transformers(
    origin: Origin, weights: Weights, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Each call's logits, computed from the whole text with no cache."""
    import transformers

    if weights.repack not in (None, "lossless"):
        message = f"it would run the weights as they were before --weights {weights.repack}"
        raise NoReference(message, "it has no --weights")
    transformers.logging.disable_progress_bar()
    model = load_pretrained(origin, device, dtype)
    texts = (torch.tensor([text], device=device) for text in sequences(weights.spec))
    return [model(text, use_cache=False).logits[:, -1].cpu() for text in texts]


def _against(ours: Reference, row: str, theirs: Sequence[Tensor]) -> Outcome:
    tolerance, runs = ours.tolerances["logits"], []
    for kind in dict.fromkeys(CALLS):
        error = max(
            relative_error(seen["logits"], logits)
            for call, seen, logits in zip(CALLS, ours.values, theirs, strict=True)
            if call == kind
        )
        run = Run(1, row, kind.step, kind.stage, False, error, tolerance, "logits", True)
        if error > tolerance:
            run = replace(run, agrees=False, wrong_ranks=(0,), first_divergence="logits")
        runs.append(run)
    return Outcome(tuple(runs))
