"""Attention over the paged KV cache, and the projection and RoPE that fill it."""
