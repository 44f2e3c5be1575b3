"""Reads a model's config and weights."""
