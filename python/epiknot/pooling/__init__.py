"""The pooling rules, and an adapter for each kind of result. This package imports no model."""
