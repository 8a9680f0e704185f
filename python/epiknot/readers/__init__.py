"""Tidy frames from the files that epidemiologists have: CDC WONDER, SEER*Stat, GBD and ordinary tables."""
