"""What `collector run` puts on a job's PYTHONPATH. It uses only the standard library."""
