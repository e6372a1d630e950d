"""Guided by coverage. An input that fails is left in findings/, where the tests replay it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["collector"]):
    from tests.fuzz.targets import TARGETS

seconds, *names = sys.argv[1:] or ["60"]
if not names:
    runs = (subprocess.call([sys.executable, "-m", __package__, seconds, n]) for n in TARGETS)
    sys.exit(int(any(list(runs))))
parse, seeds = TARGETS[names[0]]
with tempfile.TemporaryDirectory(prefix="fuzz-") as corpus:
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    findings = Path(__file__).with_name("findings") / f"{names[0]}-"
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={findings}", "-timeout=20"]
    atheris.Setup([sys.argv[0], corpus, *options, "-verbosity=0", "-print_final_stats=1"], parse)
    atheris.Fuzz()
