"""The arguments that the commands which run a model share."""

from pathlib import Path
from typing import Annotated

import typer

ModelArgument = Annotated[
    str, typer.Argument(help="A hub id, a folder, or a seeded model such as random:8b.")
]
AdapterOption = Annotated[
    str | None, typer.Option(metavar="PATH", help="A LoRA to merge: a folder or a hub id.")
]
RevisionOption = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")]
RanksOption = Annotated[
    int | None, typer.Option(help="Local ranks to start. Default: 1, or torchrun's.")
]
ModeOption = Annotated[
    str | None,
    typer.Option(
        help="eager, compile, reduce-overhead or graph. Default: graph on CUDA, else eager."
    ),
]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu or cuda. Default: cuda if there is one.")
]
DtypeOption = Annotated[
    str | None,
    typer.Option(help="float32, bfloat16 or float16. Default: 16 bits on CUDA, else float32."),
]
CollectivesOption = Annotated[str, typer.Option(help="auto, nccl, gloo or symmetric.")]
CacheTokensOption = Annotated[
    int | None, typer.Option(help="Fix the size of the KV cache. Default: as needed and as fits.")
]
ExactOption = Annotated[
    bool, typer.Option("--exact", help="Give the same bits in any batch, mode and rank count.")
]
WeightsOption = Annotated[
    str | None, typer.Option(help="Quantize 16-bit weights: fp8, int8, int4 or lossless.")
]
ActivationsOption = Annotated[
    str,
    typer.Option(
        help="Inputs of fp8 weights: fp8, full (--dtype), or auto (as the checkpoint asks)."
    ),
]
KvCacheDtypeOption = Annotated[str, typer.Option(help="auto (--dtype), or fp8 for half the size.")]
MaxModelLenOption = Annotated[
    int | None, typer.Option(metavar="N", help="A shorter context than the model's, in tokens.")
]
DraftOption = Annotated[
    str | None, typer.Option(metavar="ngram|MODEL", help="Use speculative decoding.")
]
DraftTokensOption = Annotated[
    int | None, typer.Option(metavar="K", help="The most tokens to draft in a step.")
]
GenerationConfigOption = Annotated[
    str | None,
    typer.Option(
        metavar="JSON", help="Replace fields of the model's generation config. null unsets one."
    ),
]
TemperatureOption = Annotated[float | None, typer.Option(help="Sampling temperature. 0 is greedy.")]
TopKOption = Annotated[int | None, typer.Option(help="Sample from the best K tokens. 0: all.")]
TopPOption = Annotated[float | None, typer.Option(help="Sample from this much probability mass.")]
ChatTemplateOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A Jinja chat template to use in place of the checkpoint's."),
]
