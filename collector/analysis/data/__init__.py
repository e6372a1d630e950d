"""A run's stored data as columns, and the tools that every analysis uses on them."""
