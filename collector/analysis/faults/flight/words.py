"""Tells the causes of a hang as fault reports, and says what the dumps leave unknown."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from collector.analysis.faults.flight.causes import Cause, LooseEnd, Reason, find_causes
from collector.analysis.faults.flight.groups import Group, Job, line_up
from collector.analysis.faults.flight.waits import Wait
from collector.analysis.faults.job_line import Line, job_lines
from collector.analysis.faults.reports import Report, placed
from collector.formats.flight_dump import GLOO, Call, FlightDump, State
from collector.text.units import counted
from collector.vocabulary.collectives import ranks_text

MAX_CALLS, MAX_LINES = 1000, 12  # of one report
MAX_NAMED = 4  # ranks or pairs that get words of their own

_ADVICE = {
    Reason.MISMATCH: "Look for a branch, a loop or a shape that depends on the rank or its data.",
    Reason.ABSENT: (
        "Read the log of {ranks} for an exception or a device error. In a job that still hangs, "
        "`py-spy dump` there shows the line."
    ),
    Reason.DEADLOCK: "Make all ranks call their collectives, sends and receives in one order.",
    Reason.DEVICE: "Look for a stuck kernel on {ranks}, and for Xid errors in `dmesg` there.",
    Reason.NO_DUMP: (
        "Fetch what is missing from the host of {ranks}. If nothing was written, read the log "
        "there: a rank that was killed or frozen writes no dump."
    ),
    Reason.UNLISTED: "Check which ranks the job gave to that group.",
    Reason.LINK: (
        "Run with TORCH_NCCL_ENABLE_TIMING=1 to see whose device starts the call, and with "
        "NCCL_DEBUG=INFO for the network."
    ),
}


class Diagnosis(NamedTuple):
    """All that a job's dumps tell."""

    reports: list[Report]
    verdict: str  # what to say where there are no reports
    scope: str
    not_checked: list[str]
    warnings: list[str]


def diagnose(dumps: Mapping[int, FlightDump], unread: Mapping[int, str]) -> Diagnosis:
    """`unread` says what is wrong with each file that could not be read, by rank."""
    job = line_up(dumps, max([*dumps, *unread]))
    reports = [_report(cause, job) for cause in find_causes(job)]
    calls = sum(len(dump.calls) for dump in job.dumps.values())
    of = f"{len(job.dumps):,} of " if len(job.dumps) < job.size else ""
    scope = f"Flight-recorder dumps of {of}{counted(job.size, 'rank')}, with "
    scope += f"{counted(calls, 'call')} in {counted(len(job.groups), 'process group')}."
    warnings = [f"{text}." for text in list(unread.values())[:MAX_NAMED]]
    warnings += _gaps(job, has_reports=bool(reports))
    return Diagnosis(reports, _verdict(job), scope, list(_not_checked(job, reports)), warnings)


def report_lines(report: Report) -> list[str]:
    details = [*report["evidence"], f"Try: {report['advice']}"]
    return [report["cause"], *(f"  {line}" for line in details)]


def _verdict(job: Job) -> str:
    if not any(dump.calls or dump.last_enqueued for dump in job.dumps.values()):
        return "The dumps hold no calls, so nothing can be told. Set TORCH_FR_BUFFER_SIZE=2000."
    if job.outdated:
        return "No rank is seen to hold up another, but the dumps are not of one moment."
    whose = " with a dump" * bool(job.missing)
    return f"No rank{whose} is seen to be stuck, and no collective differs between ranks."


def _gaps(job: Job, *, has_reports: bool) -> Iterator[str]:
    if missing := job.missing:
        follows = "None of the others is seen to wait, but a fault there would not show"
        if has_reports:
            follows = "A chain of waits cannot be followed past a rank with no dump"
        yield f"{_subject(missing, 'has', 'have')} no dump. {follows}."
    if job.outdated:
        yield (
            f"{_subject(job.outdated, 'was', 'were')} left out, for a dump that is older than the "
            "others: the job was still running, or the file is of an earlier attempt."
        )


def _not_checked(job: Job, reports: list[Report]) -> Iterator[str]:
    if job.missing or job.outdated:
        yield f"What {ranks_text(sorted(job.missing + job.outdated))} did: no dump of that moment."
    if reports:
        yield "How long the ranks had waited: a dump does not say when it was written."
    elif any(call.state < State.RETIRED for dump in job.dumps.values() for call in dump.calls):
        yield "Whether the calls in flight went on to finish."
    if any(group.backend == GLOO for group in job.groups):
        yield "Sends and receives: gloo records none, so a rank that waits in one looks free."
        yield "Whether a call that all ranks made has failed: gloo records only that it ended."
    if not job.is_size_known:
        yield f"Ranks above {job.size - 1}: these dumps do not say how many the job had."
    for group in [each for each in job.groups if each.is_renumbered][:1]:
        yield f"Mismatches in {_group(group)}: its batches of sends took collectives' numbers."
    yield "Time and memory: dumps have no timeline."


def _report(cause: Cause, job: Job) -> Report:
    waits = list(dict.fromkeys(wait for level in cause.levels for wait in level))
    waits += [each.wait for each in cause.loose if each.wait not in waits]
    first = waits[0]
    call = next((first.calls[rank] for rank in cause.ranks if rank in first.calls), first.call)
    return {
        "kind": "hang",
        "reason": cause.reason.value,
        "cause": _headline(cause, first) + _also_stuck(cause),
        "rank": next(iter(cause.ranks), None),
        "ranks": cause.ranks,
        "waiting_ranks": cause.waiting,
        "unexplained_ranks": _loose_ranks(cause),
        "missing_ranks": job.missing,
        "time_ns": call.time_ns,
        **dict.fromkeys(["step", "pid", "host", "recovered"]),
        **placed(_lines(call)),
        "collectives": [_described(wait, cause) for wait in waits[:MAX_CALLS]],
        "evidence": list(_evidence(cause, call, job)),
        "advice": _ADVICE[cause.reason].format(ranks=ranks_text(cause.ranks)),
    }


def _described(wait: Wait, cause: Cause) -> Report:
    involved = {*wait.calls, *wait.absent, *wait.unknown}
    return {
        "group": wait.group.name,
        "description": wait.group.description,
        "seq": wait.call.seq if wait.call.peer is None else None,
        "name": wait.call.name,
        "ranks": [rank for rank in cause.ranks if rank in involved],
        "waiting": sorted(n for n, call in wait.calls.items() if call.state != State.FINISHED),
        "absent": wait.absent,
        "unknown": wait.unknown,
        "text": _sentence(wait),
    }


def _headline(cause: Cause, first: Wait) -> str:
    ranks, is_one = cause.ranks, len(cause.ranks) == 1
    others = counted(len(cause.waiting), "other rank")
    holds = f"{_subject(ranks, 'holds', 'hold')} up {others}"
    stuck = _subject(cause.waiting, "is", "are") + " stuck"
    match cause.reason:
        case Reason.MISMATCH:
            what = f"{_title(first)} of {_group(first.group)}"
            if len(ranks) == len(first.calls):
                return f"Mismatch: {ranks_text(ranks)} made different calls as {what}"
            return f"Mismatch: {ranks_text(ranks)} made another call than the rest as {what}"
        case Reason.ABSENT:
            they = "it has" if is_one else "they have"
            return f"Hang: {holds}: {they} not made a call that others wait in"
        case Reason.DEADLOCK if not cause.waiting:
            return f"Deadlock: {ranks_text(ranks)} wait for each other, in different calls"
        case Reason.DEADLOCK:
            return f"Deadlock: {holds}, by waiting in another call than they do"
        case Reason.DEVICE:
            return f"Hang: {holds}: {'its device is' if is_one else 'their devices are'} behind"
        case Reason.NO_DUMP:
            return f"Hang: the waits of {others} lead to {ranks_text(ranks)}, with no dump"
        case Reason.UNLISTED if ranks:
            return f"Hang: {holds}, probably: no other rank is outside every call"
        case Reason.UNLISTED:
            return f"Hang: {stuck}, and the dumps do not say for whom"
        case Reason.LINK:
            return f"Hang: {stuck}, and no rank is behind. A device or a link is the likely cause"


def _loose_ranks(cause: Cause) -> list[int]:
    return sorted({rank for each in cause.loose for rank in each.wait.calls})


def _also_stuck(cause: Cause) -> str:
    if cause.reason == Reason.UNLISTED or not cause.loose:
        return ""
    who = _subject(_loose_ranks(cause), "is", "are").capitalize()
    what = "which may be a deadlock" if any(n.circular for n in cause.loose) else "on ranks unknown"
    return f". {who} stuck in another group, {what}"


def _loose_sentence(end: LooseEnd) -> str:
    text = f"{_sentence(end.wait)} That group's ranks are not recorded."
    if plain := [rank for rank in end.candidates if rank not in end.circular]:
        text += f" It may lack {ranks_text(plain)}."
    if end.circular:
        who = ranks_text(end.circular)
        text += f" If it lacks {who}, stuck in turn, that may be a deadlock."
    return text


def _evidence(cause: Cause, call: Call, job: Job) -> Iterator[str]:
    loose = {each.wait for each in cause.loose}
    known = ([wait for wait in level if wait not in loose] for level in cause.levels)
    levels = [line for level in known for line in _level_lines(level)]
    at = 0 if cause.reason == Reason.UNLISTED else 1  # early, as later lines may be left out
    levels[at:at] = map(_loose_sentence, cause.loose)
    yield from levels[:1]
    for line in _lines(call)[-1:]:
        yield f"That call is at {line.where} in {line.function}."
    yield from _remarks(cause, job)
    yield from list(dict.fromkeys(levels))[1:MAX_LINES]
    if len(levels) > MAX_LINES:
        yield f"{len(levels) - MAX_LINES:,} more calls wait in turn. See --format json."


def _remarks(cause: Cause, job: Job) -> Iterator[str]:
    if cause.reason == Reason.ABSENT:
        yield f"{_subject(cause.ranks, 'waits', 'wait')} in no recorded call.".capitalize()
        for rank in cause.ranks[:MAX_NAMED]:
            for last in job.dumps[rank].calls[-1:]:
                at = "".join(f", at {line.where}" for line in _lines(last)[-1:])
                yield f"Rank {rank}'s last call was {_call(last)} in group {last.group}{at}."
    if cause.reason == Reason.NO_DUMP and len(cause.ranks) > 1:
        yield "Any of those ranks may be the cause, and the rest may wait for it."
    if cause.suspects and cause.reason == Reason.UNLISTED:
        yield f"Unless the waits form a circle, they end at {ranks_text(cause.suspects)}."
    elif cause.suspects:
        who = _subject(cause.suspects, "has", "have").capitalize()
        yield f"{who} no dump, and may be a cause too, or only wait in turn."


def _level_lines(waits: list[Wait]) -> Iterator[str]:
    """A pipeline has a like message for each pair of ranks, so those share a line."""
    alike = collections.defaultdict(list)
    for wait in waits:
        if wait.call.peer is None or len(wait.calls) > 1 or not (wait.absent or wait.unknown):
            yield _sentence(wait)
        else:
            alike[wait.call.name, wait.group.description, bool(wait.absent)].append(wait)
    for (name, description, is_absent), same in alike.items():
        if len(same) == 1:
            yield _sentence(same[0])
            continue
        pairs = sorted((*wait.calls, *wait.absent, *wait.unknown) for wait in same)
        verb = "send to" if name == "send" else "receive from"
        peers = ranks_text(list(dict.fromkeys(peer for _, peer in pairs)))
        who = _subject(list(dict.fromkeys(rank for rank, _ in pairs)), "waits", "wait")
        state = "have not made the matching call" if is_absent else "have no dump"
        yield f"In {description or 'their groups'}, {who} to {verb} {peers}, which {state}."


def _sentence(wait: Wait) -> str:
    start = f"In {_group(wait.group)}, "
    if wait.sides:
        sides = (f"{ranks_text(n)} made {_call(wait.calls[n[0]])}" for n in wait.sides[:MAX_NAMED])
        has_finished = all(call.state == State.FINISHED for call in wait.calls.values())
        end = " It finished, so its result may be wrong." * has_finished
        return f"{start}{_title(wait)} differs: {', and '.join(sides)}.{end}"
    number = f"{_title(wait)}, " if wait.call.peer is None else ""
    have_failed = all(call.state == State.RETIRED for call in wait.calls.values())
    verbs = ("waited", "waited") if have_failed else ("waits", "wait")
    parts = [f"{start}{_subject(sorted(wait.calls), *verbs)} in {number}{_call(wait.call)}"]
    made = "made it" if wait.call.peer is None else "made the matching call"
    started = sorted(rank for rank, call in wait.calls.items() if call.state == State.STARTED)
    unstarted = sorted(wait.calls.keys() - started) if started else []
    for ranks, state in (
        (wait.absent, f"not {made}"),
        (wait.finished, "finished it"),
        (unstarted, "enqueued it, but not started it"),
        (wait.unknown, "no dump"),
    ):
        parts += [f"{_subject(ranks, 'has', 'have').capitalize()} {state}"] if ranks else []
    return ". ".join(parts) + "."


def _title(wait: Wait) -> str:
    return f"collective {wait.call.seq}" if wait.call.peer is None else "a message"


def _group(group: Group) -> str:
    return f"group {group.name}" + f" ({group.description})" * bool(group.description)


def _call(call: Call) -> str:
    shapes = " ".join(str(list(shape)) for shape in call.shapes[:2]) + " …" * (len(call.shapes) > 2)
    return f"{call.name} of {shapes} {call.dtype}".strip() if shapes else call.name


def _lines(call: Call) -> list[Line]:
    in_python = (each for each in call.frames[::-1] if each.filename.endswith((".py", ">")))
    return job_lines([Line(each.filename, each.line, each.name, "") for each in in_python])


def _subject(ranks: Iterable[int], singular: str, plural: str) -> str:
    ranks = list(ranks)
    return f"{ranks_text(ranks)} {singular if len(ranks) == 1 else plural}"
