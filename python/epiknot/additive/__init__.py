"""Additive models: GAMLSS and the copula selection model."""
