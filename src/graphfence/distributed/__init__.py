"""The ranks that share a model: their group, its collectives, the shard plan and launching."""
