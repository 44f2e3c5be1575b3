"""The decoder, and a file for each family of models. See docs/inference/adding-a-model.md."""
