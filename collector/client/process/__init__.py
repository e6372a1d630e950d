"""Being a guest in the job's process: its signals, forks, descriptors and threads."""
