"""Requests in and text out: `LLM`, and the engine that steps for it."""
