"""The shard plan, sharded layers and collectives."""
