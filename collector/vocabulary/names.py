"""Names that one part records and another looks for. Stored runs have them, so they are fixed."""

# Spans.
GARBAGE_COLLECTION = "garbage collection"
COMPILATION = "torch.compile"
LOADER_START = "DataLoader.__iter__"
BACKWARD = "backward"
OWN_WAIT = "collector: waiting for the device"  # before and after kernels are sampled
OWN_SAMPLING = "collector: sampling kernels"  # Kineto's start, its stop, and reading its events
FULL_QUEUE = "Command Buffer Full"  # CUPTI's name for a launch's wait for room in the queue
TOO_MANY_NAMES = "<too many names>"  # stands for every name past a process's limit

# The names of rows in the table `facts`, each with what its value is.
ACCELERATOR = "accelerator"  # its kind, such as cuda
COLLECTIVES = "collectives"  # JSON: how far each process group has got, while none moves
HOOK = "hook"  # which observer saw the operators
INVOCATION = "invocation"  # JSON that tells one `collector run` from another
LOST_KERNELS = "lost kernels"  # how many launches of one window have no kernel
NAN_SEARCH = "nan search"  # the level at which the job was searched
ROLE = "role"  # of a process that serves another: DATA_WORKER
SKIPPED_STEP = "skipped step"  # the number of one whose update a gradient scaler left out
STARTED_BY = "started by"  # WORKER_POOL

DATA_WORKER = "data worker"
WORKER_POOL = "multiprocessing"

# The folders of the code that runs inside a job, to be left out of its stacks. The last is where
# the first release had its frameworks.
OWN_FOLDERS = r"/collector/(client|capture|frameworks|pytorch)/"
