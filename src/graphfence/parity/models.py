"""Runs a model in each mode on this job's ranks, and compares it with a single rank."""

import logging
from dataclasses import replace

from graphfence.distributed.launch.peers import Peers
from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.runtime.build import load_decoder
from graphfence.inference.runtime.job import Place, joined
from graphfence.inference.runtime.options import CAPTURING_MODES
from graphfence.parity.decoder_subject import DecoderSubject, part_of
from graphfence.parity.experiment import Experiment
from graphfence.parity.one_rank import (
    OneRank,
    from_first_rank,
    run_exactly,
    run_one_rank,
    run_rounded,
)
from graphfence.parity.results import Outcome, not_run
from graphfence.parity.trial import Trial, observe_safely

log = logging.getLogger(__name__)


def compare_modes(experiment: Experiment) -> Outcome:
    with joined(experiment.options) as place:
        # Results travel through the store, so they do not depend on the collectives under test.
        peers = place.peers
        whole = _one_rank(experiment, place, peers)
        decoder = load_decoder(experiment.weights, experiment.options, place)
        logits = [seen["logits"].to(place.device) for seen in whole.results.values]
        subject = DecoderSubject(decoder, logits)
        if place.device.type == "cuda" and experiment.modes[0] != "eager":
            # Loading a kernel or a communicator synchronizes the device, and could hide a race.
            observe_safely(subject, with_layers=False)
        parts = [part_of(seen, decoder) for seen in whole.results.values]
        trial = Trial(subject, replace(whole.results, values=parts), lambda: whole.layers, peers)
        return sum((_judge(trial, mode, place) for mode in experiment.modes), whole.outcome)


def _one_rank(experiment: Experiment, place: Place, peers: Peers) -> OneRank:
    weights, dtype = experiment.weights, experiment.options.torch_dtype
    first = place.group.rank == 0
    plain = experiment.unrounded or weights
    own = run_one_rank(plain, place.device, dtype, experiment.origin) if first else None
    if own is not None and experiment.unrounded is not None:
        own = run_rounded(own, weights, place.device, dtype)
    if own is not None and experiment.options.exact:
        own = run_exactly(own, weights, experiment.options, place)
    return from_first_rank(own, peers)


def _judge(trial: Trial, mode: str, place: Place) -> Outcome:
    log.info("comparing %s on %d x %s", mode, place.group.size, place.device.type)
    try:
        return trial.judge(mode)
    except GraphfenceError as error:
        # The runtime raises on every rank when a mode that was meant to capture did not.
        if isinstance(error, InputError) or mode not in CAPTURING_MODES:
            raise
        return not_run([mode], [place.group.size], "not captured") + Outcome(notes=(str(error),))
