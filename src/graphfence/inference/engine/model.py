"""A model that is opened but not loaded, so that mistakes show before the weights are read."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint, open_checkpoint
from graphfence.inference.checkpoints.files import local_paths
from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.generation_config import note_unapplied, with_overrides
from graphfence.inference.engine.settings import check_settings, make_request
from graphfence.inference.engine.start import follow, resolve_ranks, start_engine
from graphfence.inference.runtime.exact import exact_spec
from graphfence.inference.runtime.job import job_size
from graphfence.inference.runtime.options import Options, resolve_options
from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.formats.detect import chat_format
from graphfence.inference.text.prompts import Prompt, is_conversation, with_system
from graphfence.inference.text.tokenizer import Tokenizer, open_tokenizer, read_chat_template

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Model:
    checkpoint: Checkpoint
    tokenizer: Tokenizer | None
    options: Options
    ranks: int
    # The fields that the user has replaced in the checkpoint's generation config.
    generation_overrides: Mapping[str, Any] | None = None
    # The text of `--chat-template`.
    chat_template: str | None = None

    @property
    def in_job(self) -> bool:
        """Whether its ranks are this process and its peers, as under torchrun."""
        return self.ranks > 1 and self.ranks == job_size()

    def paths(self) -> list[Path]:
        """The files that loading reads: the model's, its adapter's and a local draft's."""
        draft = self.options.draft
        return self.checkpoint.paths() + (local_paths(draft) if draft else [])

    def start(self, leads: bool = False) -> Engine:
        """In a job, rank 0 `leads` when it alone knows the prompts, and the others `follow`."""
        note_unapplied(self.checkpoint)
        return start_engine(self.checkpoint, self.options, self.ranks, leads and self.in_job)

    def follow(self) -> None:
        if self.in_job:
            follow(self.checkpoint, self.options)

    def begin(self, request: Request, splits: bool = False) -> Generation:
        """An answer's text keeps its reasoning, unless it must fit a schema or `splits` is set."""
        tokenizer, parser = self.tokenizer, None
        splits |= request.grammar is not None
        if tokenizer is not None and request.answer_start is not None and (splits or request.stop):
            parser = chat_format(tokenizer).parser(request, reads_calls=not splits)
        vocabulary = self.checkpoint.spec.vocabulary
        return Generation(
            request,
            tokenizer,
            vocabulary,
            parser,
            keeps_whole_text=not splits,
            drops_first_space=True,
        )


def open_model(
    model: str | os.PathLike[str],
    ranks: int | None,
    *,
    mode: str | None,
    device: str | None,
    dtype: str | torch.dtype | None,
    collectives: str,
    adapter: str | os.PathLike[str] | None,
    revision: str | None,
    cache_tokens: int | None,
    weights: str | None = None,
    activations: str = "auto",
    kv_cache_dtype: str = "auto",
    max_model_len: int | None = None,
    exact: bool = False,
    draft: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
    generation_config: Mapping[str, Any] | None = None,
    chat_template: Path | None = None,
) -> Model:
    if not isinstance(model, str | os.PathLike):
        raise _not_a_name(model)
    template = None if chat_template is None else read_chat_template(chat_template)
    checkpoint = open_checkpoint(
        os.fspath(model),
        adapter=adapter,
        revision=revision,
        weights=weights,
        activations=activations,
        kv_cache_dtype=kv_cache_dtype,
        max_model_len=max_model_len,
    )
    if generation_config is not None:
        checkpoint = with_overrides(checkpoint, generation_config)
    options = resolve_options(
        *(mode, device, dtype, collectives, checkpoint.dtype, cache_tokens),
        exact=exact,
        draft=draft,
        draft_tokens=draft_tokens,
    )
    ranks = resolve_ranks(checkpoint, ranks)
    if options.exact:
        exact_spec(checkpoint.spec, options.tuned).shards(ranks)
    return Model(
        checkpoint,
        open_tokenizer(checkpoint, template),
        options,
        ranks,
        generation_config,
        template,
    )


def _not_a_name(model: object) -> InputError:
    kind = type(model).__name__
    if isinstance(model, torch.nn.Module):
        return InputError(
            f"the model is a {kind} object in memory, but LLM loads a folder or a hub id: save "
            "it with save_pretrained and give that folder, or shard it with graphfence.parallelize"
        )
    return InputError(f"the model is a {kind}, but must be a folder, a hub id or random:NAME")


@dataclass(slots=True)
class RequestBuilder:
    """Builds the requests of one call. A prompt's own settings override the call's."""

    model: Model
    settings: Mapping[str, Any]
    system: str | None = None
    _noted: bool = field(default=False, init=False)
    _tried: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self._try_grammar(
            check_settings(self.model.checkpoint, self.model.tokenizer, self.settings)
        )

    def request(self, prompt: Prompt, own: Any = None, index: int = 0) -> Request:
        if own is not None and not isinstance(own, Mapping):
            raise InputError(f"its settings are a {type(own).__name__}, but must be a dict")
        given = {name: value for name, value in (own or {}).items() if value is not None}
        settings = {**(own or {}), **self.settings, **given}
        if "seed" in given:
            # The index tells apart prompts that share the call's seed. A prompt with a seed of
            # its own must draw the same tokens as it does alone, wherever it is in the batch.
            index = 0
        if self.system is not None and (settings.get("chat") or is_conversation(prompt)):
            prompt = with_system(self.system, prompt)
        model = self.model
        return make_request(model.checkpoint, model.tokenizer, prompt, settings, index, self._note)

    def requests(self, prompts: Sequence[Prompt], own: Any = None) -> list[Request]:
        if own is None:
            own = [None] * len(prompts)
        if not isinstance(own, list | tuple) or len(own) != len(prompts):
            raise InputError(f"settings must be a list of {len(prompts)}: a dict for each prompt")
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self.request(prompt, own[index], index))
                self._try_grammar(requests[-1])
            except InputError as error:
                if len(prompts) == 1:
                    raise
                raise InputError(f"prompt {index + 1} of {len(prompts)}: {error}") from None
        return requests

    def _try_grammar(self, request: Request) -> None:
        """Compiles each new grammar once, since some faults show only against the vocabulary."""
        if request.grammar is not None and request.grammar not in self._tried:
            self._tried.add(request.grammar)
            self.model.begin(request)

    def _note(self, message: str) -> None:
        if not self._noted:
            log.warning("%s", message)
        self._noted = True
