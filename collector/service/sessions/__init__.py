"""Each client from its greeting to its end, and the queues that its packets wait in."""
