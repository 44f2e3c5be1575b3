"""Reads a LoRA adapter and merges it into the weights as they load."""
