"""Runs an unmodified script in several modes and at several rank counts, and compares the runs.

Inside each rank, `rank` installs the `overrides` and the `recorder`, which writes `samples` of
tensors as `records`. In the parent, `comparison` decides which runs to `launch`, and `matching`
compares two of them, with `layouts` to put the ranks' pieces together again.
"""
