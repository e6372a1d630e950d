"""Pure functions from a run to tables and findings. Nothing here imports the service."""
