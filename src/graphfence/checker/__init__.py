"""Checks a program."""
