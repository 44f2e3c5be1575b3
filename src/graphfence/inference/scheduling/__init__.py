"""Who runs next, and on which pages. Imports no torch."""
