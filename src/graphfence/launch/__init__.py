"""Starts and stops ranks."""
