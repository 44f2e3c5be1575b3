"""Linear layers: weight formats, matrix products and the embedding lookup."""
