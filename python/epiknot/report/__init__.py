"""A fitted trend as a directory of tables, figures and one HTML page."""
