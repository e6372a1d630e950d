"""The line that has made a setting, where the job has told of one."""

import contextlib
import json

from collector.analysis.model.locations import Location, locations
from collector.analysis.model.stacks import Line
from collector.analysis.reading.dataset import Dataset
from collector.vocabulary.names import SET_AT


def line_of(dataset: Dataset, setting: str, *clients: int) -> Location:
    """The last that any of these processes has told of."""
    for fact in reversed(dataset.table("facts").to_pylist()):
        if fact["name"] == SET_AT and fact["process"] in clients:
            with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
                if (told := json.loads(fact["value"]))["setting"] == setting:
                    line = Line(str(told["file"]), int(told["line"]), str(told["function"]))
                    catalog = dataset.once(locations)[fact["process"]].catalog
                    return Location(line, catalog.statement(line))
    return Location()
