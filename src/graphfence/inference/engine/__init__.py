"""The decode loop, its modes and the LLM class."""
