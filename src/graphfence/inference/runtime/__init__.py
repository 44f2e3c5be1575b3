"""What runs on one rank: its buffers, cache, passes, CUDA graphs and speculative decoding."""
