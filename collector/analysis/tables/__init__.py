"""The summary tables of `docs/tables.md`. Each file registers some with `@assembler`."""

from collector.plugins import import_all

import_all(__name__)
