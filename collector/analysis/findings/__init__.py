"""What a reader should know first, in plain words. `docs/report.md` gives the thresholds.

Each file registers rules with `@rule`. A rule looks at the `Evidence`, and yields `Finding`s.
"""

from collector.plugins import import_all

import_all(__name__)
