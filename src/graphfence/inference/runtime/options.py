"""How a model is run: the choices, their defaults, and the combinations that are refused."""

import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from graphfence.errors import InputError

MODES = ("eager", "compile", "reduce-overhead", "graph")
CAPTURING_MODES = ("reduce-overhead", "graph")
DEVICES = ("cpu", "cuda")
DTYPES = ("float32", "bfloat16", "float16")
COLLECTIVES = ("auto", "nccl", "gloo", "symmetric")
MAX_DRAFT_TOKENS = 15


@dataclass(frozen=True, slots=True)
class Options:
    mode: str
    device: str
    dtype: str
    collectives: str
    # With None the cache grows on demand, or for a server takes all the free memory.
    cache_tokens: int | None = None
    exact: bool = False
    # "ngram", or a model's name.
    draft: str | None = None
    draft_tokens: int | None = None

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def tuned(self) -> bool:
        """Whether the Triton kernels apply."""
        return self.device == "cuda" and self.dtype != "float32"

    @property
    def backend(self) -> str:
        return "gloo" if self.device == "cpu" or self.collectives == "gloo" else "nccl"


def resolve_options(
    mode: str | None = None,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    collectives: str = "auto",
    stored_dtype: str = "bfloat16",
    cache_tokens: int | None = None,
    *,
    exact: bool = False,
    draft: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
) -> Options:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = _choice("device", device, DEVICES)
    collectives = _choice("collectives", collectives, COLLECTIVES)
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch sees no CUDA device here: use --device cpu")
    if mode is None:
        mode = "graph" if device == "cuda" and collectives != "gloo" else "eager"
    if dtype is None:
        half = "float16" if stored_dtype == "float16" else "bfloat16"
        dtype = half if device == "cuda" else "float32"
    dtype = _choice("dtype", str(dtype).removeprefix("torch."), DTYPES)
    if cache_tokens is not None and (type(cache_tokens) is not int or cache_tokens < 1):
        raise InputError(
            f"cache_tokens is {cache_tokens!r}, but must be a whole number of 1 or more"
        )
    if type(exact) is not bool:
        raise InputError(f"exact is {exact!r}, but must be True or False")
    mode, draft = _choice("mode", mode, MODES), _draft(draft, draft_tokens)
    options = Options(mode, device, dtype, collectives, cache_tokens, exact, draft, draft_tokens)
    if exact and device == "cuda" and not options.tuned:
        raise InputError("float32 on a GPU cannot be exact: use bfloat16, float16 or --device cpu")
    if mode in CAPTURING_MODES and device != "cuda":
        raise InputError(f"mode {mode} captures CUDA graphs and needs a GPU: use eager or compile")
    if mode in CAPTURING_MODES and collectives == "gloo":
        raise InputError(f"mode {mode} cannot capture Gloo's collectives: use --collectives nccl")
    if collectives in ("nccl", "symmetric") and device != "cuda":
        raise InputError(f"{collectives} collectives need a GPU: use --collectives gloo")
    if collectives == "symmetric" and not options.tuned:
        raise InputError("symmetric collectives need the tuned kernels: use bfloat16 or float16")
    if device == "cuda" and not find_spec("triton"):
        raise InputError("the GPU kernels need Triton: install a PyTorch build that comes with it")
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    if (device, mode) == ("cpu", "compile") and not any(map(shutil.which, compilers)):
        raise InputError("mode compile needs a C++ compiler on a CPU: install g++, or set CXX")
    return options


def _draft(draft: object, tokens: object) -> str | None:
    if tokens is not None and (type(tokens) is not int or not 1 <= tokens <= MAX_DRAFT_TOKENS):
        raise InputError(
            f"draft_tokens is {tokens!r}, but must be a whole number from 1 to {MAX_DRAFT_TOKENS}"
        )
    if draft is None:
        if tokens is not None:
            raise InputError("--draft-tokens needs a draft: add --draft ngram or --draft MODEL")
        return None
    if not isinstance(draft, str | os.PathLike):
        raise InputError(f"draft is {draft!r}, but must be 'ngram', a folder or a hub id")
    return os.fspath(draft)


def _choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if str(value) not in choices:
        raise InputError(f"there is no {name} {value!r}: use one of {', '.join(choices)}")
    return str(value)
