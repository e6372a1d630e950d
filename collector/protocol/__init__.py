"""What a job and the service agree on: packets, framing, shared memory and capture options."""
