"""Validation of the formulas and tables of a joint model."""
