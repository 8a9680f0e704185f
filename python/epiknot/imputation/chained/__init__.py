"""Chained equations: the validation of a call, the kernel's model, and the runs of its chains."""
