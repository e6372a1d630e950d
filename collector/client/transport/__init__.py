"""The client's connection to the service, and the thread that keeps it."""
