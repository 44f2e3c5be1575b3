"""`parallelize` and the tensor-parallel layers, for users' own modules."""
