"""Records numbered spans and dumps until it is told to end, and keeps count in a shared file."""

import signal
import sys
import time

import numpy as np

import collector

BATCH, SPANS = 500, 100  # in each turn, with one dump
TURNS, BEGUN, ACKED_TURNS, ACKED_SPANS, ORDER, OBEYED, RAISED, CAUGHT = range(8)
WORK, NO_FLUSHES, END = range(3)


def tensor(turn):
    return np.full(1 + turn % 7 * 20_000, turn)


class Job:
    """SIGUSR1 raises a timeout in its turn, and it goes on with the next."""

    def __init__(self, client, state):
        self.client, self.state = client, state
        self.is_in_a_turn = False
        signal.signal(signal.SIGUSR1, self.time_out)

    def time_out(self, *_):
        if self.is_in_a_turn:
            self.is_in_a_turn = False
            self.state[RAISED] += 1
            raise TimeoutError

    def run(self):
        state = self.state
        while (order := int(state[ORDER])) != END:
            state[OBEYED], turn = order, int(state[BEGUN])
            state[BEGUN] = turn + 1
            try:
                self.is_in_a_turn = True
                self.record(turn)
                if order == WORK and turn % 5 == 0:
                    self.flush(turn)
                self.is_in_a_turn = False
            except TimeoutError:
                state[CAUGHT] += 1
            time.sleep(0.005)

    def record(self, turn):
        names = ["kept", "filtered"] * (BATCH // 2)
        self.client.add_spans(names, np.arange(turn * BATCH, (turn + 1) * BATCH), 1)
        for _ in range(SPANS):
            with self.client.span("host"):
                pass
        self.client.dump("kept", tensor(turn))
        self.state[TURNS] += 1

    def flush(self, turn):
        try:
            stored = self.client.flush(timeout_s=1).stored
        except collector.ServiceError:
            return
        self.state[ACKED_TURNS] = turn + 1  # first: if it dies here, the check is only weaker
        self.state[ACKED_SPANS] = stored


def main(path, rank, on_full, address=None):
    with collector.connect(address, run="run", rank=int(rank), on_full=on_full) as client:
        Job(client, np.memmap(path, np.int64, "r+")).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
