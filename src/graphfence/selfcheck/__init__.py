"""The checker on graphfence's own runtime, where the two halves meet."""
