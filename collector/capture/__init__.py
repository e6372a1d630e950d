"""What a run keeps: the capture options, and how a job applies them as it records."""
