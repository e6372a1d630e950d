"""What a job held in memory, over time."""
