"""Jobs with one cause each. The line that a finding should name ends with `# cause`."""

import concurrent.futures
import gc
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import torch

import collector
from tests.casebook.parts import Trainer, join_ranks, launch, loader, main


def decode(at):
    total = 0
    for number in range(600_000):  # cause
        total += number % 7  # cause
    return torch.randn(64, 128)


def read_slowly(at):
    time.sleep(0.04)  # cause
    return torch.randn(64, 128)


def slow_items(load, workers):
    trainer = Trainer("small")
    for batch in loader(30, globals()[load], num_workers=workers):
        trainer.step(batch)


def slow_first_steps():
    trainer = Trainer("mlp")
    for step in range(60):
        trainer.step()
        time.sleep(0.15 * (step < 15))  # cause


def many_small_waits():
    trainer = Trainer("small")
    for _ in range(30):
        trainer.step()
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause
        time.sleep(0.01)  # cause


def evaluates_on_training_data():
    trainer, batches = Trainer("mlp"), loader(40, lambda _: torch.randn(256, 512))
    for step, batch in enumerate(batches):
        trainer.step(batch)
        if step % 10 == 9:
            trainer.model.eval()
            with torch.no_grad():
                [trainer.model(each) for each in batches]  # cause
            trainer.model.train()


def slow_collate():
    def collate(items):
        np.sort(np.random.rand(2_000_000))  # cause
        return torch.stack(items)

    trainer = Trainer("small")
    for batch in torch.utils.data.DataLoader(torch.randn(960, 128), 32, collate_fn=collate):
        trainer.step(batch)


def operators_in_a_worker():
    def augment(at):
        resize = torch.nn.functional.interpolate
        image = resize(torch.ones(3, 3, 256, 256), 900, mode="bicubic")  # cause
        return image.flatten()[: 64 * 128].view(64, 128).clone()

    trainer = Trainer("small")
    for batch in loader(25, augment, num_workers=1):
        trainer.step(batch)


def starved_queue():
    ready, trainer = queue.Queue(2), Trainer("small")
    threading.Thread(target=lambda: [ready.put(n) for n in loader(30, read_slowly)]).start()
    for _ in range(30):
        trainer.step(ready.get())


def workers_start_each_epoch():
    trainer = Trainer("small")
    batches = loader(3, torch.randn(3, 64, 128).__getitem__, num_workers=2)
    for _ in range(12):
        for batch in batches:
            trainer.step(batch)


def hot_loop(kind, count):
    trainer = Trainer(kind)
    for _ in range(30):
        trainer.step()
        best = max(number * number % 1009 for number in range(count))  # cause
    return best


def hot_library_call():
    trainer, history = Trainer("cnn"), [{"loss": n / 7} for n in range(30_000)]
    for _ in range(30):
        trainer.step()
        json.dumps(history)  # cause


def numpy_metric():
    trainer, scores = Trainer("lstm"), np.random.rand(500_000)
    for _ in range(30):
        trainer.step()
        np.argsort(scores)  # cause


def hot_hook():
    def watch(module, inputs, output):
        re.findall(r"(a|b)+c", "ab" * 500)  # cause

    trainer = Trainer("transformer")
    trainer.model.layers[1].register_forward_hook(watch)
    for _ in range(25):
        trainer.step()


def sleep(kind, ms):
    trainer = Trainer(kind)
    for _ in range(25):
        trainer.step()
        time.sleep(ms / 1000)  # cause


def blocking_command():
    trainer = Trainer("cnn")
    for _ in range(25):
        trainer.step()
        subprocess.run(["sleep", "0.03"], check=True)  # cause


def wait_for_a_future():
    trainer, pool = Trainer("small"), concurrent.futures.ThreadPoolExecutor(1)
    for _ in range(30):
        with collector.step():
            trainer.step()
            pool.submit(time.sleep, 0.03).result()  # cause


def thread_holds_the_gil():
    def count():
        while True:
            sum(range(1000))  # cause

    trainer = Trainer("small")
    threading.Thread(target=count, daemon=True).start()
    for _ in range(12):
        trainer.step()


def thread_takes_the_gil_once():
    def count():
        sum(number % 3 for number in range(20_000_000))  # cause

    trainer = Trainer("mlp")
    for step in range(120):
        trainer.step()
        if step == 30:
            threading.Thread(target=count).start()


def frequent_evaluation():
    trainer = Trainer("mlp")
    for step in range(30):
        trainer.step()
        if step % 5 == 4:
            trainer.model.eval()
            with torch.no_grad():
                for _ in range(40):
                    trainer.model(trainer.batch)  # cause
            trainer.model.train()


def frequent_checkpoints():
    trainer, state = Trainer("cnn"), [torch.zeros(2**22) for _ in range(6)]
    for step in range(32):
        trainer.step()
        if step % 4 == 3:
            torch.save(state, "state.pt")  # cause
    os.remove("state.pt")


def scale(x):  # cause
    return (x * 2).relu()


def recompiles(every):
    trainer, compiled = Trainer("small"), torch.compile(scale, dynamic=False, backend="aot_eager")
    for step in range(6 * every):
        trainer.step(compiled(torch.randn(8 + step // every, 128)))


def garbage():
    trainer, kept = Trainer("small"), [[number] for number in range(1_000_000)]
    for _ in range(20):
        trainer.step()
        gc.collect()  # cause
    return kept


def tiny_operators():
    trainer = Trainer("small")
    for _ in range(20):
        loss = trainer.loss()
        for row in range(800):
            loss = loss + trainer.batch[row % 64, 0] * 1e-9  # cause
        trainer.update(loss)


def tiny_layers():
    trainer = Trainer("small")
    deep = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(1500)))
    for _ in range(20):
        trainer.update(deep(trainer.loss()))  # cause


def stall(kind, steps, every, ms):
    trainer = Trainer(kind)
    for step in range(steps):
        trainer.step()
        if step % every == every - 1:
            time.sleep(ms / 1000)  # cause


def stall_by_the_clock():
    trainer, due = Trainer("cnn"), 0
    for _ in range(200):
        trainer.step()
        if time.monotonic() > due:
            sum(number % 3 for number in range(4_000_000))  # cause
            due = time.monotonic() + 0.6


def one_large_batch():
    trainer = Trainer("transformer")
    for step in range(30):
        trainer.step(torch.randn(4, 400 if step == 17 else 32, 128))


def extra_work():
    trainer = Trainer("mlp")
    for step in range(42):
        loss = trainer.loss()
        if step % 7 == 5:
            torch.linalg.svdvals(torch.randn(900, 900))  # cause
        trainer.update(loss)


def one_slow_item():
    def load(at):
        time.sleep(0.8 * (at == 20))  # cause
        return torch.randn(256, 512)

    trainer = Trainer("mlp")
    for batch in loader(40, load, num_workers=1):
        trainer.step(batch)


def growing_list():
    trainer, history = Trainer("small"), []
    for _ in range(80):
        history += [trainer.step().item()] * 8000
        sum(each * each for each in history)  # cause


def stopped():
    trainer = Trainer("mlp")
    wake = f"sleep 0.2; kill -STOP {os.getpid()}; sleep 1; kill -CONT {os.getpid()}"
    for step in range(80):
        trainer.step()
        if step == 20:
            subprocess.Popen(["sh", "-c", wake])


def busy_neighbours():
    spin = "while :; do :; done"
    others = [subprocess.Popen(["sh", "-c", spin]) for _ in range(2 * os.cpu_count())]
    try:
        trainer = Trainer("mlp")
        for _ in range(40):
            trainer.step()
    finally:
        for each in others:
            each.send_signal(signal.SIGKILL)


def late_rank(how):
    rank = join_ranks()
    trainer = Trainer("cnn", torch.nn.parallel.DistributedDataParallel)
    for step in range(25):
        if rank == 1 and (how == "always" or (how == "once" and step == 14)):
            time.sleep(0.05 if how == "always" else 1)  # cause
        trainer.step(torch.randn(128, 3, 32, 32) if (rank, how) == (1, "batch") else None)


def exposed_all_reduce():
    join_ranks()
    trainer, large = Trainer("small"), torch.ones(2**24)
    for _ in range(20):
        trainer.step()
        torch.distributed.all_reduce(large)  # cause


def starved_device():
    trainer = Trainer("small")
    for batch in loader(16, read_slowly):
        launch(5, 2)
        trainer.step(batch)


def drained_device():
    from tests.gpu import pretend

    trainer = Trainer("small")
    for _ in range(16):
        launch(10, 6)
        pretend.synchronize()  # cause
        trainer.step()
        sum(number % 3 for number in range(800_000))


def launch_bound_device():
    trainer = Trainer("small")
    for _ in range(16):
        launch(0.001, 1500)
        trainer.step()


def kept_graph():
    trainer, losses = Trainer("mlp"), []
    for _ in range(25):
        trainer.step()
        losses.append(trainer.model(trainer.batch).mean())  # cause


def raises():
    trainer = Trainer("small")
    for step in range(20):
        trainer.step()
        assert step < 12  # cause


def plain_python():
    def count(limit):
        return sum(1 for n in range(2, limit) if all(n % d for d in range(2, n // 2)))  # cause

    print(count(20_000), file=sys.stderr)


if __name__ == "__main__":
    main(globals())
