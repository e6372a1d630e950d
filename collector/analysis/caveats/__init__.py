"""What a reader must know before trusting a run's numbers."""
