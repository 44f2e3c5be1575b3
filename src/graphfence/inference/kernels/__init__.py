"""The kernels, in a folder for each kind of layer. `ops.py` is their interface.

`reference.py` defines the ops in plain PyTorch, and `exact.py` replaces their sums for `--exact`
on a CPU. `tuned.py` gathers the Triton kernels.
"""
