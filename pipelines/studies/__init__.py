"""Variants × seeds: which differences between settings are real."""
