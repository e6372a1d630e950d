"""`why`: the findings of a run, each with its cause, location and cost."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from collector.cli import options
from collector.cli.output import report_failures, write_table
from collector.text.messages import screen_width, warn
from collector.text.progress import reading
from collector.workflows.sources import diagnose_dumps, open_sources

if TYPE_CHECKING:
    from collector.analysis.views.why import Explanation

_WIDTH = 120


@click.command(short_help="Say why a job is slow, grows or died, and what that costs.")
@options.sources
@options.narrowing
@options.peak_tflops
@options.cluster
@options.output_format
def why(
    sources: tuple[Path, ...],
    narrowing: dict[str, Any],
    peak_tflops: float | None,
    cluster: str | None,
    output_format: str,
) -> int:
    """Say why a job is slow, grows or died, and what that costs.

    With --steps or --ranks, it explains those against the rest of the run.

    \b
    Example:
      collector why runs/first
      collector why runs/first --steps 8412
    """
    if diagnosis := diagnose_dumps(sources, narrowing, prefers_traces=True):
        from collector.analysis.views.why import explain_dumps

        return _show(explain_dumps(diagnosis), diagnosis.warnings, output_format)
    with open_sources(sources, narrowing, cluster, peak_tflops=peak_tflops) as dataset:
        from collector.analysis.caveats import lost_data
        from collector.analysis.views.why import explain

        with reading("reading", dataset.count_spans_read):
            view = dataset.once(explain)
        job = dataset.job.number if dataset.job else None
        return _show(view, dataset.once(lost_data.warnings), output_format, job)


def _show(
    view: "Explanation", warnings: list[str], output_format: str, job: int | None = None
) -> int:
    import attrs

    from collector.analysis.findings.finding import as_dict
    from collector.analysis.reading.cells import INTEGER, REAL, TEXT, from_rows
    from collector.analysis.views.why import explanation_lines

    answer = view.answer
    if output_format == "json":
        whole = {
            "metrics": attrs.asdict(view.metrics),
            "findings": list(map(as_dict, answer.findings)),
            "not_checked": view.not_checked,
            "scope": view.scope,
            "job": job,
            "time": view.time,
            "idle": list(map(attrs.asdict, view.idle.parts)),
            "hardware": view.hardware and attrs.asdict(view.hardware),
            "roofline": view.roofline and attrs.asdict(view.roofline),
            "own_cost": view.own_cost and attrs.asdict(view.own_cost),
            "warnings": warnings,
        }
        print(json.dumps(whole, indent=2))
    elif output_format == "csv":
        columns = {"kind": TEXT, "text": TEXT, "cost_ns": INTEGER}
        columns |= dict.fromkeys(["where", "cause", "advice"], TEXT)
        columns |= {"share": REAL, "user_where": TEXT}
        rows = [
            (*(getattr(each, name) for name in columns), *(each.saving or (None, None)))
            for each in answer.findings
        ]
        columns |= {"saving_low": REAL, "saving_high": REAL}
        write_table(from_rows(columns, rows), "csv", sys.stdout)
        warn(f"not checked: {each}" for each in view.not_checked)
    else:
        print(*explanation_lines(view, screen_width(sys.stdout) or _WIDTH), sep="\n", flush=True)
    warn(warnings)
    return report_failures(answer.failures)
