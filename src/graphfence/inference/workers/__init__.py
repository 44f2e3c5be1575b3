"""Runs an engine's commands on one rank or many. Workers make no decisions."""
