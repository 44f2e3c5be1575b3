"""Latent attention, whose cache holds one compressed row for all heads of a token."""
