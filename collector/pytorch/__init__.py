"""What the first release's `collector run` looks for in a job. The code is in `frameworks/`."""
