"""From what size each rule makes a finding. `docs/why.md` explains them to users.

A share is of the step time unless it says otherwise.
"""

MS = 1_000_000

LEAST_COST_NS = 100 * MS  # of any cost on the host, in all
MOST = 0.5  # of some extra time, for one thing to be called its cause


class HostCostLimits:
    """A wait for data, a line, evaluation, checkpoints or garbage collection."""

    SHARE = 0.15
    GARBAGE_SHARE = 0.1
    SHARE_WITHOUT_STEPS = 0.3  # where set-up cannot be told from the work
    SHARE_ON_A_LOADED_MACHINE = 0.3
    SPREAD_SHARE = 0.35  # of many lines together
    DEVICE_WAIT_SHARE = 0.1  # from which the device may hide what the host does
    LEAST_A_STEP_NS = 1 * MS
    LONG_NS = 500 * MS  # in all, for garbage collection and for many lines
    LONG_PAUSE_NS, LONG_PAUSES = 5 * MS, 4  # or so many collections of this length
    CALL_NS = 15_000  # what calling an operator may cost the line that does
    LINE_SHARE = 0.03  # of a function's time, for one of its lines to count
    UNEVEN_RATIO = 1.2  # of one rank's time to the mean rank's, for the cost to be that rank's


class GilLimits:
    """Another thread holds the GIL."""

    HELD_SHARE = 0.7  # of the time that is to be explained


class SmallWorkLimits:
    """Many tiny operators, and long gaps between operators in a trace."""

    TINY_SHARE, TINY_COUNT = 0.5, 500
    OUTSIDE_SHARE = 0.3


class RecompilingLimits:
    """Either is enough."""

    SHARE, LONG_NS = 0.03, 500 * MS


class CommunicationLimits:
    """What computing does not hide, without waits for late ranks."""

    ON_DEVICE_SHARE, ON_HOST_SHARE = 0.1, 0.25
    FOR_OTHER_RANKS_SHARE = 0.15  # from which a wait for ranks that were not chosen is told
    ON_A_LOADED_HOST_SHARE = 0.5  # where a backend's threads also wait for cores


class DeviceLimits:
    """Shares of a device's time."""

    IDLE_PART_SHARE, IDLE_SHARE = 0.1, 0.2  # for one cause, or else for all together
    COPYING_SHARE = 0.1
    HIDDEN_COPIES_SHARE = 0.25  # of the copies, which kernels must be able to hide for that to help
    UNKNOWN_SHARE = 0.01  # from which time whose kernels a trace may lack is told
    SHORT_GAP_NS = 30_000


class FlawLimits:
    """Work that a known fix makes cheaper. It is the middle of the saving's range that counts."""

    ON_DEVICE_SAVING, ON_HOST_SAVING = 0.1, 0.15
    DEFAULTS_SAVING = 0.25  # on a CPU, for what nearly every job there does
    LEAST_A_STEP_NS, LEAST_STEPS = 1 * MS, 4  # on a CPU. Fewer steps must cost LEAST_COST_NS
    NEAR_THE_BOUND = 0.5  # of the step time that its operators must take, for a job to be near that


class FusionLimits:
    """Chains of element-wise operators."""

    LEAST_LINKS, LEAST_ELEMENTS = 3, 1 << 14
    SIZE_RATIO = 4  # of the largest tensor of a chain to the smallest that counts as a link
    VIEW_NS = 50_000  # an unknown operator that takes less on a CPU ends no chain
    SHOWN = 0.15  # of the hottest function's time, for another to be named


class OptimizerLimits:
    """An embedding table that is updated whole."""

    ROWS_READ = 0.05  # in one step


class AlignmentLimits:
    """Sizes that tensor cores do not like."""

    LEAST_SIZE = 32  # a smaller one is no better for being padded
    ON_HOST_SHARE = 0.25  # of the time in operators, from which a job on a CPU is warned


class SlowKernelLimits:
    """Shares of its bound below which a call is told of."""

    ON_DEVICE_OF_BOUND, ON_HOST_OF_BOUND = 0.1, 0.03
    LEAST_CALL_NS = 100_000


class SlowStepLimits:
    """Steps that take far longer than the usual one."""

    LEAST_STEPS = 8  # after the warm-up
    RATIO, EXCESS_NS = 1.25, 10 * MS
    SPREADS = 6  # times the spread of the quicker steps
    SHARE = 0.05  # of the run, for all that have one cause
    ALONE_NS, LONG_NS = 100 * MS, 500 * MS  # for one that does not recur; one that always counts
    LEAST_RECURRENCES = 3
    SHAPES_RATIO, EXTRA_WORK_RATIO = 2, 1.5
    UNKNOWN_RATIO, UNKNOWN_NS = 3, 150 * MS
    MACHINE_RATIO, MACHINE_NS = 2, 250 * MS
    TRACED_RATIO = 2  # over the other traced steps, where collector's cost is still in those
    CHOSEN_SPREADS, CHOSEN_SHARE = 3, 0.25  # for steps that the user has asked about
    CHOSEN_CAUSE_SHARE = 0.2  # of their extra time, for a cause to be told


class SlowdownLimits:
    """The last fifth of a run against its first."""

    LEAST_STEPS = 15
    RATIO, UNEXPLAINED_RATIO = 1.3, 2.5  # a machine's speed drifts by less
    HOOKS_RATIO = 2  # by which the parameters' hooks must have slowed more than the rest
    HOOKS_SHARE = 0.1  # of what the backward pass has gained, that they must take themselves
    LEAST_A_STEP_NS = 2 * MS


class StragglerLimits:
    """A rank that comes late to its collectives."""

    LEAST_STEPS = 4
    SHARE, LEAST_NS = 0.1, 2 * MS
    UNEXPLAINED_SHARE = 0.4  # two hosts' cores may differ by less with nothing amiss


class MachineLimits:
    """Time that the kernel's counters say was taken from a process."""

    SHARE, LEAST_NS = 0.2, 200 * MS
    CROWDED_SHARE = 0.5  # where it is the job's own threads that compete
    OTHERS_CORES = 0.3
    # Of a slow step's extra time. A slow line also waits longer for a core, so that takes more.
    OVER_A_LINE, OVER_WORK = 0.75, 0.4


class GpuLimits:
    """From a GPU's own counters."""

    THROTTLED_SHARE = 0.05  # of the time, that it may have cost or that the hardware has stepped in
    SHARED_TIME, SHARED_MEMORY = 0.1, 0.2  # shares of the GPU's
    COVERAGE = 0.5  # of the judged time, below which its counters are called missing


class EdgeLimits:
    """Time after the last step, which no rule judges."""

    SHARE, LEAST_NS = 0.2, 1000 * MS


class SettingLimits:
    """Anomaly mode and blocking launches, whose fixes cost nothing."""

    SAVING = 0.05
    UNTIMED = (0.15, 0.5)  # of anomaly mode's recorded time, that it may take besides
    LEAST_KERNELS, LONG_KERNEL_NS, CLOCK_ERROR_NS = 10, 50_000, 2000
    AWAITED_SHARE = 0.9  # of the kernels' time, for launches to be called blocking


class ThreadLimits:
    """More of torch's threads than cores."""

    RATIO = 1.5  # of the threads to the cores
    FULL = 0.6  # of the cores, that they must use where no operator shows what they cost
    GRAIN = 1 << 15  # elements, from which torch splits a call among its threads
    OF_BOUND = (0.33, 0.7)  # that calls reach with a core for each thread


class LoaderLimits:
    """When more workers cannot help."""

    FULL = 0.9  # of the cores, that workers use or wait for
    BUSY = 0.6  # the same, where there is a worker for each core
    SPARE = 0.2  # of a core, by which its counters may be off
    ALONE = 1.5  # busy workers during the waits, up to which one works alone
    RARE_RATIO = 3  # of a wait, to the time in which each worker usually makes a batch


class TunerLimits:
    """cuDNN's tuner."""

    LEAST_NS, RATIO = 1 * MS, 5  # of a call that was tuned, and over the quickest call
    LEAST_STEPS, STILL_AT = 3, 0.75  # with such calls, and how far into the run the last one is
    LEAST_REMOVED = 0.6


class PoolLimits:
    """One worker of a pool that is busy alone."""

    SHARE, LEAST_NS, STRETCH_NS = 0.25, 400 * MS, 200 * MS  # in all, and at a time
    GAP_NS, PAUSE_NS = 1 * MS, 30 * MS  # between samples, and the least that is work or a wait
    MOST_WORKERS = 8  # the busiest, that are tried


class PaddingLimits:
    """Shares of a batch's tokens."""

    LEAST_BATCHES = 3
    TO_THE_LONGEST = 0.85  # that are left by padding to the longest, for that to be advised
    REAL_SHARE = 0.5  # that are no padding, below which batches of like length are advised
    SORTED_RATIO = 1.1  # of such a batch's width to its mean length, at the most
    STAYS = 0.2  # of the time for the tokens that go, at the most


class GradientSyncLimits:
    """Gradients that are reduced in every micro-batch."""

    SAVING = 0.05
    LEAST_REMOVED = 0.8  # of the exposed time, as a wait for a late rank only moves


class CopyLimits:
    """Copies between a host and its device."""

    LEAST_DOWNLOAD_NS = 100_000  # from which one is slow for its size, and not for its wait
    RATED_BYTES = 1 << 20  # the rate of a smaller one says nothing


class AllocatorLimits:
    """A device's allocator that goes to the driver."""

    LEAST_STEPS = 2  # with kernels, to tell what it does in each from a first call
    LEAST_RETRIES, RETRIES_A_STEP = 3, 0.1  # where their cost is not known
