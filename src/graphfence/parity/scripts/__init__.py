"""Runs an unmodified script in several modes and at several rank counts, and compares the runs.

Inside each rank, `instrument` installs the `overrides` and the taps, whose `recorder` writes
`samples` of tensors. In the parent, `comparison` decides which runs to `launch`, and `matching`
compares two of them, with `layouts` to put the ranks' pieces together again.
"""
