"""A rank's loaded model, whose weights can be replaced, and which can leave its device for a while.

CUDA graphs hold the addresses of the weights and of the cache. So whenever one of those moves, the
runner is closed with all its graphs, and a new one is made, just as when the model was loaded.
"""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from graphfence.inference.checkpoints.updates.shard import ShardWriter
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.runner import Runner


class LoadedModel:
    """All ranks make the same calls. `decoders` has the model, and then its draft model if any."""

    def __init__(
        self, weights: Weights, decoders: Sequence[Decoder], new_runner: Callable[[], Runner]
    ) -> None:
        self._weights, self._decoders, self._new_runner = weights, decoders, new_runner
        self._device, self._group = decoders[0].device, decoders[0].group
        self._runner: Runner | None = new_runner()

    @property
    def runner(self) -> Runner:
        assert self._runner is not None, "the engine runs no step while the model is asleep"
        return self._runner

    def synchronize(self) -> None:
        """Waits for every stream, since the caller's need not be the runner's."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def write(self, name: str, first: int, rows: Tensor) -> None:
        """Runs on the caller's stream, and so after the trainer's own work on these `rows`."""
        with _plain_tensors():
            self._writer.write(name, first, rows)

    def finish_update(self) -> None:
        self.synchronize()
        if self._writer.finish() or self._runner is None:
            self._release_runner()
            self._runner = self._new_runner()

    def sleep(self) -> None:
        """Frees the graphs and the cache, and moves the weights to the host.

        The small buffer in symmetric memory stays, because the other ranks have mapped it.
        """
        self.synchronize()
        self._release_runner()
        with _plain_tensors():
            for parameter in self._parameters():
                if parameter.is_cuda:
                    # Pinned memory is several times faster to copy, in both directions.
                    host = torch.empty_like(parameter, device="cpu", pin_memory=True)
                    parameter.data = host.copy_(parameter)
        torch.cuda.empty_cache()

    def wake(self) -> bool:
        """Returns False, with every rank still asleep, if the weights do not fit on one of them."""
        if not (fits := self._try_to_wake()):
            self.sleep()
        if self._group.name is not None:
            own = torch.tensor([int(fits)], device=self._device)
            if not (fits := bool(self._group.stack(own).all())):
                self.sleep()
        return fits

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    def _try_to_wake(self) -> bool:
        try:
            with _plain_tensors():
                for parameter in self._parameters():
                    parameter.data = parameter.to(self._device)
            self._runner = self._runner or self._new_runner()
        except torch.OutOfMemoryError:
            return False
        self.synchronize()
        return True

    def _release_runner(self) -> None:
        self.close()
        # Compiled code may keep the cache alive in a reference cycle.
        gc.collect()

    def _parameters(self) -> Iterator[nn.Parameter]:
        for decoder in self._decoders:
            yield from decoder.parameters()

    @functools.cached_property
    def _writer(self) -> ShardWriter:
        return ShardWriter(self._decoders[0], self._weights)


@contextmanager
def _plain_tensors() -> Iterator[None]:
    """The caller may be in inference mode, whose tensors cannot be written to outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield
