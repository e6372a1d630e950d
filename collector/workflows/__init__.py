"""What commands do from start to end: record a command, import traces, open sources."""
