"""The taps on CUDA's streams, events, allocator and graphs."""
