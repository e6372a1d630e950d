"""All that needs an accelerator: a pretend one in CI, and a real one in `make gpu-check`."""
