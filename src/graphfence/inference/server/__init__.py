"""The HTTP server of `graphfence serve`. `protocols/` has one translation for each protocol."""
