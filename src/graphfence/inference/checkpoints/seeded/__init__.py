"""The `random:NAME` models: real shapes with seeded weights."""
