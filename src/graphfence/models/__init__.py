"""The one decoder, its spec and the checkpoint reader."""
