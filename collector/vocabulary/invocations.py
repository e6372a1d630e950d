"""What a process tells of how it was started, in its `hello` and in the fact INVOCATION."""

import attrs
import msgspec


@attrs.frozen
class Invocation:
    """As `client/process/identity.py` writes it. A client may leave out any field, or all."""

    id: str = ""  # of the `collector run` above it
    slurm_step: str = ""
    requeues: str = "0"
    since_ns: int = 0  # when it connected, since the epoch
    parents: tuple[int, ...] = ()  # the pids of its ancestors, the nearest first
    rendezvous: str = ""  # torchrun's id of the job, and the port at which its ranks meet
    world_size: str = ""
    agent: str = ""  # the torchrun above it: its pid, and when that began
    worker: int = 0  # the pid of the process that this torchrun started: itself or an ancestor
    restarts: str = "0"  # as this torchrun has counted them. Each host's counts for itself

    def may_meet(self, other: "Invocation") -> bool:
        """False if the two cannot be ranks of one start of one job."""
        is_same_launch = (self.slurm_step, self.requeues) == (other.slurm_step, other.requeues)
        is_same_round = bool(self.agent or other.agent) or self.restarts == other.restarts
        told = (self.rendezvous, other.rendezvous), (self.world_size, other.world_size)
        return is_same_launch and is_same_round and all(a == b for a, b in told if a and b)


def parse_invocation(text: str) -> Invocation | None:
    try:
        return msgspec.json.decode(text, type=Invocation)
    except (msgspec.DecodeError, TypeError, RecursionError):
        return None
