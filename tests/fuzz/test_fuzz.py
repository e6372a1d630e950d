import random
from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS

FINDINGS = sorted(Path(__file__).with_name("findings").glob("*-*"))


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_what_once_broke_a_parser_is_read_or_refused(path):
    TARGETS[path.name.partition("-")[0]][0](path.read_bytes())


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_samples_are_read_or_refused(name):
    (parse, samples), chance = TARGETS[name], random.Random(0)
    for sample in samples():
        for _ in range(150):
            data = bytearray(sample)
            for _ in range(chance.randint(1, 3)):
                at, other = chance.randrange(len(sample)), chance.randrange(len(sample))
                piece = chance.choice([b"", chance.randbytes(1), b"9" * 20, sample[other:][:9]])
                data[at : at + chance.choice([0, 1, len(piece)])] = piece
            parse(bytes(data))
