"""The parts of a fused kernel's layout, and of a fault in one."""

from typing import Annotated

import attrs
from msgspec import Meta

from collector.protocol.fields import Address, Count, Index, Text
from collector.vocabulary.kinds import NONE


@attrs.frozen(kw_only=True)
class Code:
    """Where a sub-kernel's code lies for one type of core. An entry of 0 is unused."""

    core_type: Text
    size: Count
    entries: Annotated[tuple[Address, ...], Meta(max_length=4)]


@attrs.frozen(kw_only=True)
class SubKernel:
    """One of the kernels that were fused, and where its code is."""

    binary: Text = ""
    offset: Address = 0  # of its function, as the binary's symbol table counts
    name: Text = ""
    code: tuple[Code, ...] = ()


@attrs.frozen(kw_only=True)
class QueuedTask:
    """One run of a sub-kernel on a type of core, with its memory."""

    core_type: Text
    node: Count
    type: Text = ""
    blocks: Count = 0
    arguments_address: Address = 0
    arguments_size: Count = 0
    workspace_address: Address = 0
    workspace_size: Count = 0


@attrs.frozen(kw_only=True)
class Core:
    """A core that faulted. On Ascend, error registers 20 and 21 stand in for `condition`."""

    id: Count = 0
    type: Text
    start_pc: Address = 0
    pc: Address
    condition: Address = 0
    error_20: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    error_21: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    progress_node: Index = NONE
    progress_state: Index = NONE


@attrs.frozen(kw_only=True)
class Memory:
    """A copy of some of the device's memory."""

    address: Address
    data: bytes
