"""Turns PyTorch's activity into events. The taps are grouped by what they watch."""
