"""For the tests' jobs: collecting garbage takes a fifth of torch's import, and most of its exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
