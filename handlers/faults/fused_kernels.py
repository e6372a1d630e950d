"""Finds the sub-kernel in which a core faulted. What cannot be known is said, never guessed."""

from collections.abc import Callable
from typing import Any

from collector.nodes import Core, Fault, Layout

from .symbols import Symbol, symbol_at

STATES = (
    "not started",
    "entry launched",
    "sub-kernel launched",
    "sub-kernel finished",
    "entry finished",
)
MAX_SHOWN_BYTES = 4096

Report = dict[str, Any]
Reader = Callable[[str, int], Symbol]


def explain(
    fault: Fault, layout: Layout | None, max_records: int, reader: Reader = symbol_at
) -> Report:
    """Blocks, to read binaries."""
    cores = [_core(fault, layout, core, reader) for core in fault.cores]
    records: dict[str, Report] = {}
    for each in cores:
        if each.get("binary"):
            records.setdefault(each["binary"], _record(fault, each))
    report: Report = {
        "kernel": fault.kernel,
        "cores": cores,
        "exception_dump": [*records.values()][:max_records],
    }
    report["exception_records_left_out"] = max(0, len(records) - max_records)
    ids = {name: getattr(layout, name) for name in ("model", "scope")} if layout else {}
    return report | {name: number for name, number in ids.items() if number >= 0}


def _core(fault: Fault, layout: Layout | None, core: Core, reader: Reader) -> Report:
    report: Report = {
        "id": core.id,
        "type": core.type,
        "pc": hex(core.pc),
        "start_pc": hex(core.start_pc),
    }
    unknown: list[str] = report.setdefault("unknown", [])
    if not fault.fused:
        report |= {"place": "kernel", "name": fault.kernel}
        if fault.binary and 0 < core.start_pc <= core.pc:
            _add_symbol(report, reader, fault.binary, fault.offset + core.pc - core.start_pc)
        else:
            unknown.append("there is no binary, or no start PC before the PC, to find a symbol by")
        return report
    if layout is None:
        report["place"] = "unknown"
        unknown.append(f"no layout named {fault.kernel!r} was registered")
    else:
        _locate(report, fault, layout, core, reader)
    if condition := core.condition or core.error_21 << 32 | core.error_20:
        report["condition"] = _progress(layout, condition >> 8 & 0xFF, condition & 0xFF) | {
            "raw": hex(condition)
        }
    if core.progress_state >= 0 and core.progress_node >= 0:
        if fault.kernel.startswith("sk_entry") and "op_trace" not in fault.kernel:
            unknown.append("the progress counters were ignored, as this entry has no op_trace")
        else:
            report["progress"] = _progress(layout, core.progress_node, core.progress_state)
    return report


def _locate(report: Report, fault: Fault, layout: Layout, core: Core, reader: Reader) -> None:
    matches = {
        (index, core.pc - entry)
        for index, node in enumerate(layout.nodes)
        for code in node.code
        for entry in code.entries
        if code.core_type == core.type and entry and entry <= core.pc < entry + code.size
    }
    if not any(code.core_type == core.type for node in layout.nodes for code in node.code):
        report["place"] = "unknown"
        report["unknown"].append(f"the layout has no code for cores of type {core.type!r}")
    elif not matches:
        report["place"] = "entry"
    elif len(matches) > 1:
        report["place"] = "unknown"
        nodes = ", ".join(str(index) for index, _ in sorted(matches)[:8])
        report["unknown"].append(f"the PC lies in overlapping entries, of the nodes {nodes}")
    else:
        [(index, offset)] = matches
        node = layout.nodes[index]
        report |= {"place": "sub-kernel", "node": index, "name": node.name or None}
        _add_symbol(report, reader, node.binary, node.offset + offset)
        task = next((t for t in layout.tasks if (t.core_type, t.node) == (core.type, index)), None)
        if task is None:
            report["unknown"].append(
                f"no {core.type} task has the node {index}, so its arguments are unknown"
            )
        else:
            report["task"] = {"type": task.type, "blocks": task.blocks}
            report["arguments"] = _block(fault, task.arguments_address, task.arguments_size)
            report["workspace"] = _block(fault, task.workspace_address, task.workspace_size)


def _add_symbol(report: Report, reader: Reader, binary: str, address: int) -> None:
    symbol = reader(binary, address)
    report |= {"binary": binary, "binary_offset": hex(address), "symbol": symbol.name}
    report |= {"symbol_offset": symbol.offset, "source": symbol.source}
    report["unknown"] += filter(None, [symbol.unknown])


def _block(fault: Fault, address: int, size: int) -> Report | None:
    if not size:
        return None
    block: Report = {"address": hex(address), "size": size}
    for copy in fault.memory:
        if copy.address <= address and address + size <= copy.address + len(copy.data):
            block["data"] = copy.data[address - copy.address :][: min(size, MAX_SHOWN_BYTES)].hex()
    return block


def _progress(layout: Layout | None, node: int, state: int) -> Report:
    def named(index: int) -> str:
        if layout is None or index >= len(layout.nodes):
            return f"node {index}, which " + ("is out of range" if layout else "is unknown") + ","
        return f"node {index}" + (
            f" ({layout.nodes[index].name})" if layout.nodes[index].name else ""
        )

    text = STATES[state] if state < len(STATES) else f"the unknown state {state}"
    if state == 2:
        text = f"{named(node)} was running"
    elif state == 3:
        text = f"{named(node)} had finished"
        if layout is not None and node < len(layout.nodes):
            text += (
                f", and {named(node + 1)} was next"
                if node + 1 < len(layout.nodes)
                else ", the last"
            )
    return {"state": state, "node": node, "text": text}


def _record(fault: Fault, core: Report) -> Report:
    node = f", node {core['node']}" if "node" in core else ""
    names = {"display_name": fault.kernel + node, "kernel_name": core["symbol"] or core["name"]}
    kept = {name: core.get(name) for name in ("binary", "arguments", "workspace")}
    return names | {"core": core["id"], "core_type": core["type"]} | kept
