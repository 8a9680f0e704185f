"""Multiple imputation of one column."""
