"""Reruns the simulations behind every default, and fails if one breaks its promise."""

from ..running import run_all

if __name__ == "__main__":
    run_all(__package__, __doc__)
