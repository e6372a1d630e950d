"""Attaches to the libraries that a job uses, so that it need not mark its own work."""
