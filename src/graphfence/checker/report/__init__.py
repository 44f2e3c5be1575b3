"""Renders findings as text, JSON and HTML."""
