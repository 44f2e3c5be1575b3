"""Compares modes and rank counts, and narrows a disagreement down."""
