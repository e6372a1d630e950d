"""Names that a client records and that the service or a reader looks for."""

# Rows of the table `facts`.
ROLE, DATA_WORKER = "role", "data worker"
INVOCATION = "invocation"  # the service writes it, from the greeting
STARTED_BY, WORKER_POOL = "started by", "multiprocessing"

GARBAGE_COLLECTION = "garbage collection"  # a span
