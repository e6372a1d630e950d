"""The answer to "why?", as data. `docs/why.md` gives the thresholds.

Each file of rules registers them with `@rule`. A rule looks at the `Evidence`, and yields what it
has found and what it could not check. `answer.py` ranks those.
"""

from collector.plugins import import_all

import_all(__name__)
