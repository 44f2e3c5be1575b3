"""How each family of models writes turns, reasoning and tool calls."""
