"""Compiles a step's kernels for a card that is not here: `compile_for.py CAPABILITY KIB CASE...`.

Prints, as JSON, what each launch would have run. Triton's interpreter must be off.
"""

import json
import sys
from dataclasses import replace

import torch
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
    from graphfence.inference.engine import steps
    from graphfence.inference.engine.state import States
    from graphfence.inference.kernels import tuned
    from graphfence.inference.models.decoder import Decoder
    from graphfence.parallel.group import Group

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    # The tensors are on the CPU, so the gate is asked about the card in their place.
    gate = tuned.dependent.launches_early
    tuned.dependent.launches_early = lambda _: gate(torch.device("cuda", 0))
    torch.cuda.get_device_capability = lambda _: divmod(CAPABILITY, 10)
    tuned.tiles.shared_memory = lambda device: MEMORY
    for model, *sizes in (case.split(",") for case in sys.argv[3:]):
        shards, batch, capacity = map(int, sizes)
        spec = replace(seeded_spec(f"random:{model}"), windows=(0,))
        decoder = Decoder(spec, Group(0, shards), tuned, torch.device("cpu"), torch.bfloat16)
        state = States(decoder, lambda: None).get(batch, capacity)
        steps.choose(decoder, steps.decode(decoder, state), state, draws=True, cuts=True)
    print(json.dumps(list(launches.values())))


if __name__ == "__main__":
    main()
