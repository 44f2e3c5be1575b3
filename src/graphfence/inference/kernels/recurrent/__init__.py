"""The gated delta net: a short convolution, and then a recurrence over a matrix for each head."""
