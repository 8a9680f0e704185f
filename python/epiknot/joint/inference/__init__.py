"""Maximum likelihood and Hamiltonian Monte Carlo for a joint model."""
