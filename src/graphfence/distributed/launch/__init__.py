"""Starts and stops ranks, and lets them exchange messages through a c10d store."""
