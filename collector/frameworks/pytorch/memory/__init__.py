"""What holds a PyTorch job's memory, and how much room it has."""
