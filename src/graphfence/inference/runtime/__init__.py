"""One rank: its buffers, steps and modes."""
