"""Response families, copulas and truncated sampling."""
