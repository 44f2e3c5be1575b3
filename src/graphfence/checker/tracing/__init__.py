"""Turns PyTorch's activity into events, one file per tap."""
