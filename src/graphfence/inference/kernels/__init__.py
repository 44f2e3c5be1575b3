"""The decoder's ops, twice under the same names: `reference` in PyTorch, `tuned` in Triton."""
