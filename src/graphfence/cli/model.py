"""The options that say which model runs, and how."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from graphfence.cli import options as shared
from graphfence.cli.settings import parse_object

if TYPE_CHECKING:
    from graphfence.inference.engine.model import Model


@dataclass(frozen=True, slots=True)
class ModelFlags:
    model: shared.ModelArgument
    adapter: shared.AdapterOption = None
    revision: shared.RevisionOption = None
    ranks: shared.RanksOption = None
    mode: shared.ModeOption = None
    device: shared.DeviceOption = None
    dtype: shared.DtypeOption = None
    collectives: shared.CollectivesOption = "auto"
    cache_tokens: shared.CacheTokensOption = None
    weights: shared.WeightsOption = None
    activations: shared.ActivationsOption = "auto"
    kv_cache_dtype: shared.KvCacheDtypeOption = "auto"
    max_model_len: shared.MaxModelLenOption = None
    exact: shared.ExactOption = False
    draft: shared.DraftOption = None
    draft_tokens: shared.DraftTokensOption = None
    generation_config: shared.GenerationConfigOption = None
    chat_template: shared.ChatTemplateOption = None

    def paths(self, opened: "Model") -> dict[str, Sequence[Path | None]]:
        """The files that these flags make a run read, for `refuse_overwrites`."""
        return {"a file of the model": opened.paths(), "--chat-template": [self.chat_template]}

    def open(self) -> "Model":
        from graphfence.inference.engine.model import open_model

        flags = asdict(self)
        if self.generation_config is not None:
            flags["generation_config"] = parse_object("--generation-config", self.generation_config)
        return open_model(**flags)
