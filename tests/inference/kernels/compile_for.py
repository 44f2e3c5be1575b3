"""Compiles a step's kernels for a card that is not here: `compile_for.py CAPABILITY KIB CASE...`.

Prints, as JSON, what each launch would have run. Triton's interpreter must be off.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

CAPABILITY, MEMORY = int(sys.argv[1]), int(sys.argv[2]) * 1024
INT4 = {"code": "int4", "group": 128, "zeros": True, "scale_dtype": "bfloat16"}
NARROW = {
    "fp8": {"code": "fp8"},
    "blocks": {"code": "fp8", "group": 128},
    "fp8 inputs": {"code": "fp8", "input_group": 0},
    "block inputs": {"code": "fp8", "group": 128, "input_group": 128},
    "int8": {"code": "int8"},
    "int4": INT4,
    "skewed": INT4 | {"skew": 48},
    "scattered": INT4 | {"orders": 2},
    "mxfp4": {"code": "fp4", "group": 32, "scale_dtype": "uint8"},
    "lossless": {"code": "lossless", "outliers": 16},
}
# One layer of a seeded model is compiled, but all the layers of these changed ones.
_FULL = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
CHANGED = {
    "gemma4 full": ("gemma4-26b-a4b", _FULL),
    "gemma4 small": (
        "gemma4-26b-a4b",
        {
            "num_hidden_layers": 2,
            "layer_types": ["full_attention"] * 2,
            "num_kv_shared_layers": 1,
            "hidden_size_per_layer_input": 256,
            "enable_moe_block": False,
        },
    ),
}


def spec_of(model):
    from graphfence.inference.checkpoints.config import read_config
    from graphfence.inference.checkpoints.seeded.configs import seeded_config
    from graphfence.inference.checkpoints.seeded.weights import seeded_spec

    if model in CHANGED:
        name, fields = CHANGED[model]
        return read_config(seeded_config(name) | fields)[1]
    return seeded_spec(f"random:{model}")


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


launches, run = {}, triton.JITFunction.run


def spills(kernel):
    """The bytes of each thread that did not fit into its registers."""
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(kernel.asm["cubin"])
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
        return int(re.search(r" STACK:(\d+) ", subprocess.check_output(command, text=True))[1])


def make_narrow(decoder, kind):
    """Gives the layers' matrices one of `NARROW`, with no values."""
    from graphfence.inference.kernels.linear.formats import Format, Packed
    from graphfence.inference.kernels.linear.linear import Linear

    for name, matrix in decoder.layers.named_modules():
        if isinstance(matrix, Linear) and not name.endswith(("router", "latent_up")):
            (rows, columns), fields = matrix.shape, NARROW[kind]
            groups = -(-(columns + fields.get("skew", 0)) // fields.get("group", columns))
            format = Format(columns=columns, dtype="bfloat16", groups=groups, **fields)
            tensors = format.tensors(rows).items()
            matrix.hold(Packed(format, **{key: torch.empty(s, dtype=d) for key, (s, d) in tensors}))


def compile_only(self, *args, warmup, **options):
    kernel = run(self, *args, warmup=True, **options)
    assert "enable_fp_fusion" in options, kernel.name
    # A launch takes each argument as its annotation says, and the interpreter does not.
    for name, value in (dict(zip(self.arg_names, args, strict=False)) | options).items():
        assert value is not None or kernel.src.signature.get(name, "constexpr") == "constexpr", name
    launches[kernel.hash] = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "early": kernel.metadata.launch_pdl,
        "spills": spills(kernel),
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
        # A wgmma that reads registers, and is still running while later code may write them.
        "overlaps": bool(re.search(r"warp_group_dot \S+, [^:]*: tensor<", kernel.asm["ttgir"]))
        and bool(re.search(r"pendings = [1-9]", kernel.asm["ttgir"])),
    }


def main():
    from graphfence.distributed.group import Group
    from graphfence.inference.checkpoints.quantized.kv_cache import with_cache_dtype
    from graphfence.inference.kernels import dependent_launch, tiles
    from graphfence.inference.kernels.linear import weights
    from graphfence.inference.models.decoder import Decoder
    from graphfence.inference.runtime.build import _ops, make_runner
    from graphfence.inference.runtime.exact import exact_spec
    from graphfence.inference.scheduling.plan import Admission, Plan
    from graphfence.inference.scheduling.request import Sampling

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    # The tensors are on the CPU, so the gate is asked about the card in their place.
    gate = dependent_launch.launches_early
    dependent_launch.launches_early = lambda _: gate(torch.device("cuda", 0))
    torch.cuda.get_device_capability = lambda _: divmod(CAPABILITY, 10)
    weights.converts_fp8 = lambda _: CAPABILITY >= 89
    tiles.shared_memory = lambda device: MEMORY
    # A CPU has no product from 16 bits to float32.
    torch.mm = torch.addmm = lambda x, weight, *_, **__: x.new_empty(len(x), weight.shape[1])
    torch._scaled_mm = lambda x, weight, out_dtype, **_: torch.empty(
        len(x), weight.shape[1], dtype=out_dtype
    )
    for model, shards, size, dtype, *narrow in (case.split(",") for case in sys.argv[3:]):
        spec = spec_of(model)
        ops = _ops(SimpleNamespace(device="cuda", tuned=dtype != "float32"))
        if dtype == "exact":
            spec, dtype = exact_spec(spec, True), "bfloat16"
        if "fp8 cache" in narrow:
            narrow.remove("fp8 cache")
            spec = with_cache_dtype(spec, "fp8")
        like = torch.device("cpu"), getattr(torch, dtype)
        # Some models with experts begin with dense layers.
        first = next((n for n, layer in enumerate(spec.layers) if spec.experts in layer), 0)
        layers = spec.layers if model in CHANGED else spec.layers[first : first + 1]
        decoder = Decoder(replace(spec, layers=layers), Group(0, int(shards)), ops, *like)
        for kind in narrow:
            make_narrow(decoder, kind)
        runner, sampling = make_runner(decoder, "eager"), Sampling(1.0, 2, presence_penalty=1.0)
        runner.grow(2)
        runner._buffers.context_bucket = lambda *_: 1024
        slots = tuple(range(1, int(size) + 1))
        runner.launch(Plan((Admission(1, 0, sampling, adjusts=True),), decodes=slots))
    print(json.dumps(list(launches.values())))


if __name__ == "__main__":
    main()
