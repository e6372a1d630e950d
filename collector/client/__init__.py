"""What runs inside the job. Nothing here imports trio, pyarrow or rich."""
