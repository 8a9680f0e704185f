"""Figures, drawn from tables or states."""
