"""Carries out plans on one rank or many. Workers decide nothing."""
