"""Replaces the weights of a loaded model with tensors that a trainer holds in memory."""
