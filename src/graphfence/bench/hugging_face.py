"""The same model in transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from graphfence.errors import GraphfenceError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.pretrained import load_pretrained
from graphfence.inference.checkpoints.seeded.configs import seeded_config
from graphfence.inference.checkpoints.seeded.peer import seeded_peer


def transformers_model(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> Any:
    """A checkpoint's weights must have been fetched."""
    if checkpoint.origin is not None:
        loaded = load_pretrained(checkpoint.origin, device, dtype)
        # Ours is merged, and a peer that ran its adapter apart would be timed at a disadvantage.
        return loaded.merge_and_unload() if checkpoint.adapter else loaded
    return seeded_peer(seeded_config(checkpoint.name), checkpoint.spec, device, dtype)


@contextmanager
def generate_continuously(
    model: Any, settings: dict[str, Any]
) -> Iterator[Callable[[list[list[int]], list[int]], object]]:
    """The manager behind `generate_batch`, which itself has one length for all requests."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    def generate(prompts: list[list[int]], counts: list[int]) -> object:
        results: list[Any] = []
        added = []
        try:
            for prompt, count in zip(prompts, counts, strict=True):
                added.append(manager.add_request(prompt, max_new_tokens=count))
            while len(results) < len(prompts):
                if (result := manager.get_result(timeout=1)) is not None:
                    results.append(result)
                elif not manager.is_running():
                    break
        except BaseException:
            # The manager's thread, and so the process, would end only after the last of them.
            for request in added:
                manager.cancel_request(request)
            raise
        if (made := sum(len(result.generated_tokens) for result in results)) != sum(counts):
            raise GraphfenceError(f"transformers made {made} tokens, and not {sum(counts)}")
        return results

    config = GenerationConfig(eos_token_id=-1, **settings)
    # Left to itself it fills most of the memory, which on a host gets processes killed.
    limits = ContinuousBatchingConfig(max_memory_percent=0.1, max_batch_tokens=2048)
    with model.continuous_batching_context_manager(
        generation_config=config,
        continuous_batching_config=limits if model.device.type == "cpu" else None,
    ) as manager:
        yield generate
