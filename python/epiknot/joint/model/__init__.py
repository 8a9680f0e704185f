"""Design matrices, priors and the posterior density of a joint model."""
