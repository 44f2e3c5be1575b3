"""The taps on what orders threads, and on what blocks them."""
