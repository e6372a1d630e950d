"""C headers for code that records from inside a job without Python."""
