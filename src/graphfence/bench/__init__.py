"""Times the runtime beside its peers."""
