"""Turns events into findings. Imports no torch."""
