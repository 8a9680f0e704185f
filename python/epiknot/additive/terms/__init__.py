"""The terms of an additive predictor: linear blocks, smooths and group effects."""
