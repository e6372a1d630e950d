"""For the tests' jobs: collecting garbage takes a fifth of the time of importing torch."""

import gc

gc.set_threshold(200_000)
