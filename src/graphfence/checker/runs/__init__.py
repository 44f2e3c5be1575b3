"""Ways into the checker: checking(), the script runner and the watcher."""
