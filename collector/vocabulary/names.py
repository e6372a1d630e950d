"""Names that one part records and another looks for. Stored runs have them, so they are fixed."""

# Spans.
GARBAGE_COLLECTION = "garbage collection"
COMPILATION = "torch.compile"
LOADER_START = "DataLoader.__iter__"
BACKWARD = "backward"
EVALUATION = "evaluation"
CHECKPOINT = "checkpoint"
GENERATE = "generate"  # a call of a model's method of that name
LOADER_QUEUE = "waiting for a loader's queue"
OWN_WAIT = "collector: waiting for the device"  # before and after kernels are sampled
OWN_SAMPLING = "collector: sampling kernels"  # Kineto's start, its stop, and reading its events
FULL_QUEUE = "Command Buffer Full"  # CUPTI's name for a launch's wait for room in the queue
ANOMALY_STACK = "anomaly mode: taking a stack"
TOO_MANY_NAMES = "<too many names>"  # stands for every name past a process's limit

# The names of rows in the table `facts`, each with what its value is.
ACCELERATOR = "accelerator"  # its kind, such as cuda
COLLECTIVES = "collectives"  # JSON: how far each process group has got, while none moves
CPU_SPEEDS = "cpu speeds"  # JSON: one core's `tflops` by dtype, and `gbps` by working set in bytes
GPU_UUIDS = "gpu uuids"  # JSON: its number for each NVIDIA GPU in use, by UUID. The last row counts
GROUPS = "groups"  # JSON: the size of each process group that it has joined, and its rank in that
HOOK = "hook"  # which observer saw the operators
INVOCATION = "invocation"  # JSON: how the process was started, as `invocations.py` has it
LOADED = (
    "loaded"  # JSON: a hash that stands for a `file` that it has loaded, and `ns` since the epoch
)
LOST_KERNELS = "lost kernels"  # how many launches of one window have no kernel
LINES = "lines"  # BY_FUNCTION for a trace, whose stacks have only the lines of definitions
PARTIAL_STEP = "partial step"  # the number of one that a trace's end has cut short or drawn out
THINNED = "thinned"  # how many operators were taken out of a trace, at least
NAN_CHECKED = "nan checked"  # something that the search has looked at, from `nans.py`
NAN_UNCHECKED = "nan unchecked"  # in words, something that it could not look at
NAN_SEARCH = "nan search"  # the level at which the job was searched
OVERDUE_LAUNCHES = "overdue launches"  # JSON: those that have long had no kernel, under CUPTI
OVERHEAD = "overhead"  # JSON: the `percent`, and `since_ns`, when operators were first left out
ROLE = "role"  # of a process that serves another: DATA_WORKER
SAVED = "saved"  # JSON: as LOADED, for a file that it has saved
SET_AT = "set at"  # JSON: a `setting`, and the `file`, `line` and `function` that have made it
SETTINGS = "settings"  # JSON: versions, threads, the device, and some settings. The last row counts
SKIPPED_STEP = "skipped step"  # the number of one whose update a gradient scaler left out
TRACER = "tracer"  # CUPTI once our client collects every kernel, and empty when it steps aside
WAITS_FOR_RANKS = "waits for ranks"  # yes once it has been in one such call for a second, then no
STARTED_BY = "started by"  # WORKER_POOL

# Why an interval of the table `recorded` has operators.
FIRST_STEPS, SCHEDULED, AFTER_UNUSUAL = "first steps", "scheduled", "after an unusual step"
BY_TIME, FOR_KERNELS, ASKED_FOR = "by time", "for kernels", "asked for"

RECOMPILE_LIMIT = "recompile limit"  # an event of the table `torch_compiles`
ALLOCATOR_RETRIES = "allocator retries"  # in `samples`: num_alloc_retries, whenever it has grown

KINETO, CUPTI = "kineto", "cupti"  # the tracers of the table `traced`

DATA_WORKER = "data worker"
WORKER_POOL = "multiprocessing"
BY_FUNCTION = "by function"
DEVICE_NAME = "device"  # a key of SETTINGS
FOREACH, FUSED = "optimizer foreach", "optimizer fused"  # two more
# The settings of SET_AT. All but the last are keys of SETTINGS too.
ANOMALY_MODE, CUDNN_BENCHMARK = "anomaly detection", "cudnn.benchmark"
THREADS, AFFINITY = "threads", "affinity"

# The folders of the code that runs inside a job, to be left out of its stacks. The last is where
# the first release had its frameworks.
OWN_FOLDERS = r"/collector/(client|capture|frameworks|pytorch)/"
JAX_COMPILE = "jax.jit (compiling)"  # in a trace, a call that had to compile
