"""A run's crashes, exceptions, hangs and kernel faults."""
