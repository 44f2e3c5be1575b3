"""Reads a model's files: its config, weights and tokenizer."""
