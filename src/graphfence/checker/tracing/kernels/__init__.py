"""The taps on kernels that pass by the dispatcher: Inductor's and Triton's."""
