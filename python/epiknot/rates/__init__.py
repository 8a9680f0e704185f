"""Age-standardised rates."""
