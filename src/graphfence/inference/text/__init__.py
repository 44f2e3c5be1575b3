"""Everything between text and token ids: the tokenizer, prompts, grammars and chat formats."""
