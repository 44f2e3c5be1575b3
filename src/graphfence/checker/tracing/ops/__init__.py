"""The taps on ops, and on what reaches memory without one."""
