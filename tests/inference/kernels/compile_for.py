"""Compiles a step's kernels for a card that is not here: `compile_for.py CAPABILITY KIB CASE...`.

Prints, as JSON, what each launch would have run. Triton's interpreter must be off.
"""

import json
import sys
from dataclasses import replace

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget

CAPABILITY, MEMORY = int(sys.argv[1]), int(sys.argv[2]) * 1024


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


launches, run = {}, triton.JITFunction.run


def compile_only(self, *args, warmup, **options):
    kernel = run(self, *args, warmup=True, **options)
    launches[kernel.hash] = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "early": kernel.metadata.launch_pdl,
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
    }


def main():
    from graphfence.inference.checkpoints.seeded import seeded_spec
    from graphfence.inference.kernels import tuned
    from graphfence.inference.kernels.reference import Reference
    from graphfence.inference.kernels.tuned.exact import TunedExact
    from graphfence.inference.models.decoder import Decoder
    from graphfence.inference.runtime.build import make_runner
    from graphfence.inference.runtime.exact import cut_sums, exact_spec
    from graphfence.inference.scheduling.plan import Admission, Plan
    from graphfence.inference.scheduling.request import Sampling
    from graphfence.parallel.group import Group

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    # The tensors are on the CPU, so the gate is asked about the card in their place.
    gate = tuned.dependent.launches_early
    tuned.dependent.launches_early = lambda _: gate(torch.device("cuda", 0))
    torch.cuda.get_device_capability = lambda _: divmod(CAPABILITY, 10)
    tuned.tiles.shared_memory = lambda device: MEMORY
    # A CPU has no product from 16 bits to float32.
    torch.mm = lambda x, weight, **_: torch.empty(len(x), weight.shape[1])
    torch.addmm = lambda residual, *_, **__: residual
    F.linear = lambda x, weight, _: x.new_empty(len(x), len(weight))
    for model, shards, size, dtype in (case.split(",") for case in sys.argv[3:]):
        spec = seeded_spec(f"random:{model}")
        ops = Reference(tuned.attend) if dtype == "float32" else tuned
        if exact := dtype == "exact":
            spec, ops, dtype = exact_spec(spec, True), TunedExact(shards == "1"), "bfloat16"
        like = torch.device("cpu"), getattr(torch, dtype)
        decoder = Decoder(replace(spec, layers=spec.layers[:1]), Group(0, int(shards)), ops, *like)
        if exact:
            cut_sums(decoder, True)
        runner, sampling = make_runner(decoder, "eager"), Sampling(1.0, 2, presence_penalty=1.0)
        runner.grow(2)
        runner._buffers.reach = lambda *_: 1024
        slots = tuple(range(1, int(size) + 1))
        runner.launch(Plan((Admission(1, 0, sampling, adjusts=True),), decodes=slots))
    print(json.dumps(list(launches.values())))


if __name__ == "__main__":
    main()
