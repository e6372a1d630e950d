"""Records numbered spans and dumps until it is told to end, and keeps count in a shared file."""

import sys
import time

import numpy as np

import collector

BATCH, SPANS = 500, 100  # in each turn, with one dump
TURNS, BEGUN, ACKED_TURNS, ACKED_SPANS, ORDER, OBEYED = range(6)
WORK, NO_FLUSHES, END = range(3)


def tensor(call):
    return np.full(1 + call % 7 * 20_000, call)


def main(address, path, rank, on_full):
    state = np.memmap(path, np.int64, "r+")
    with collector.connect(address, run="run", rank=int(rank), on_full=on_full) as client:
        while (order := int(state[ORDER])) != END:
            state[OBEYED], turn = order, int(state[TURNS])
            state[BEGUN] = turn + 1
            names = ["kept", "filtered"] * (BATCH // 2)
            client.add_spans(names, np.arange(turn * BATCH, (turn + 1) * BATCH), 1)
            for _ in range(SPANS):
                with client.span("host"):
                    pass
            client.dump("kept", tensor(turn))
            state[TURNS] = turn + 1
            if order == WORK and turn % 5 == 0:
                try:
                    stored = client.flush(timeout_s=1).stored
                except collector.ServiceError:
                    continue
                state[ACKED_TURNS] = turn + 1  # first: if it dies here, the check is only weaker
                state[ACKED_SPANS] = stored
            time.sleep(0.005)


if __name__ == "__main__":
    main(*sys.argv[1:])
