"""The one decoder and its spec."""
