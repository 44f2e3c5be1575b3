"""Routing tokens to experts, and the products with their weights."""
