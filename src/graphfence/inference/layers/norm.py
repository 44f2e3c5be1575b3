"""The RMS norms around one half of a layer. The ops fuse them into the neighbouring products."""

from dataclasses import dataclass

from graphfence.inference.layers.parameters import Parameters, ParameterSpec, replicated, vector


@dataclass(frozen=True, slots=True, kw_only=True)
class Norms:
    eps: float
    # The checkpoint's modules for the norm of the input and of the output, where there is one.
    before: str | None = None
    after: str | None = None
    # A constant that is added to every stored weight. Gemma stores its weights minus 1.
    offset: float = 0.0

    def parameters(self, hidden_size: int) -> Parameters:
        return {
            "norm": self.weight(self.before, hidden_size) if self.before else None,
            "output_norm": self.weight(self.after, hidden_size) if self.after else None,
        }

    def weight(self, module: str, size: int) -> ParameterSpec:
        return vector(f"{module}.weight", replicated(size), self.offset)
