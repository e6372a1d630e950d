"""Span kinds and flags. A job without a service imports this, so it needs nothing else."""

NONE = -1  # no step, no parent, no device (so: the host)

MAX_NAME_CHARS = 4096

HOST_KINDS = ("op", "api", "range", "module", "step")
DEVICE_KINDS = ("kernel", "memcpy", "memset")
KINDS = (*HOST_KINDS, *DEVICE_KINDS, "communication")

# The kinds that `--range` looks for.
ENCLOSING_KINDS = ("range", "module")

MARKS = ("step_start", "forward_start", "backward_end", "step_end", "reduce_start", "reduce_end")

DECIDED = 1  # the job has applied the launch rule to this span
IN_RANGE = 2  # it began inside the range that the rule names
UNFINISHED = 4  # it was still open when its process ended
