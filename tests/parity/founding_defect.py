"""`graphfence`, with PyTorch 2.2's defect put back: nothing orders the caller after warm-up."""

import torch

from graphfence.cli.app import main

ordered = torch.cuda.Stream.wait_stream
torch.cuda.Stream.wait_stream = lambda self, other: (
    None if self == torch.cuda.default_stream() else ordered(self, other)
)
main()
