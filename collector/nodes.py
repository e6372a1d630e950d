"""The public interface for handler nodes. `docs/nodes.md` shows how to write one."""

from collector.protocol.capture import CaptureOptions
from collector.protocol.dtypes import SAFETENSORS_NAMES
from collector.protocol.kinds import DECIDED, IN_RANGE, UNFINISHED
from collector.protocol.packets import (
    ROW_TABLES,
    Attributes,
    Configure,
    Dump,
    DumpChunk,
    Enable,
    Flush,
    Label,
    Labels,
    Launch,
    LaunchDone,
    LaunchDoneReply,
    LaunchReply,
    Packet,
    Progress,
    Rows,
    Rule,
    Spans,
    Tensor,
    Terminate,
)
from collector.service.events import Event
from collector.service.labels import LabelColumn, LabelTable
from collector.service.node import ClientInfo, Context, Node, RunContext
from collector.store.files import NoRoomError, PendingFile

__all__ = [
    "DECIDED",
    "IN_RANGE",
    "ROW_TABLES",
    "SAFETENSORS_NAMES",
    "UNFINISHED",
    "Attributes",
    "CaptureOptions",
    "ClientInfo",
    "Configure",
    "Context",
    "Dump",
    "DumpChunk",
    "Enable",
    "Event",
    "Flush",
    "Label",
    "LabelColumn",
    "LabelTable",
    "Labels",
    "Launch",
    "LaunchDone",
    "LaunchDoneReply",
    "LaunchReply",
    "NoRoomError",
    "Node",
    "Packet",
    "PendingFile",
    "Progress",
    "Rows",
    "Rule",
    "RunContext",
    "Spans",
    "Tensor",
    "Terminate",
]
