"""Generalised additive models for location, scale and shape."""
