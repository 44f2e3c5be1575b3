"""Runs a script, a model or a module in several ways, and finds where the results part."""
