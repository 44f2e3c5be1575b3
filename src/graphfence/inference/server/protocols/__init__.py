"""One translation for each HTTP protocol, to `ChatRequest` and from `OutputEvent`."""
