"""A run's dumps, and its first NaN."""
