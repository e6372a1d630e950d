"""The memory and the file of stacks that a client shares with a service on its host."""
