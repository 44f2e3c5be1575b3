"""Guessing and verifying tokens for speculative decoding."""
