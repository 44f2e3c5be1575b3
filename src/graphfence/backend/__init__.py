"""The `torch.compile` backend: Inductor, with every collective finished in its own graph."""
