"""Reads quantized checkpoints, and quantizes plain ones for `--weights`."""
