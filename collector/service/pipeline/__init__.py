"""A packet's way through the nodes, into the log and on to subscribers."""
