"""Records a PyTorch job with no change to its code. `docs/pytorch.md` says what and how."""
