"""One file for each command, named after it. Each parses, calls a library and prints."""
