"""The public functions and result classes. Each validates its arguments and calls the layers below."""
