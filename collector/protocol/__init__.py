"""What a job and the service agree on: packets, their frames, shared memory and addresses."""
