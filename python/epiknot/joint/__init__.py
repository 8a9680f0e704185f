"""Joint models of a marker and an event, and their sensitivity to dropout."""
