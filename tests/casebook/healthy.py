"""Jobs with nothing wrong, though each has something that could be taken for a cause."""

import random
import time

import numpy as np
import torch

import collector
from tests.casebook.parts import Trainer, join_ranks, launch, loader, main


def plain(kind, steps):
    trainer = Trainer(kind)
    for _ in range(steps):
        trainer.step().item()


def with_a_loader(workers):
    trainer, data = Trainer("mlp"), torch.randn(30, 256, 512)
    batches = loader(30, data.__getitem__, num_workers=workers)
    for _ in range(2):
        for batch in batches:
            trainer.step(batch)


def varying_lengths():
    trainer, lengths = Trainer("transformer"), random.Random(0)
    for _ in range(50):
        trainer.step(torch.randn(4, lengths.randint(16, 96), 128))


def slow_start_and_end():
    trainer = Trainer("cnn")
    for step in range(50):
        time.sleep(0.5 * (step < 2))
        trainer.step()
    trainer.model.eval()
    with torch.no_grad():
        for _ in range(100):
            trainer.loss()
    torch.save(trainer.model.state_dict(), "model.pt")


def light_evaluation_and_saving():
    trainer = Trainer("mlp")
    for step in range(60):
        trainer.step()
        if step % 20 == 19:
            trainer.model.eval()
            with torch.no_grad():
                trainer.loss()
            trainer.model.train()
            torch.save(trainer.model.state_dict(), "model.pt")


def accumulation():
    trainer = Trainer("mlp")
    for step in range(60):
        with collector.step():
            trainer.loss().backward()
            if step % 4 == 3:
                trainer.update(trainer.loss())


def critic_and_generator():
    critic, generator = Trainer("cnn"), Trainer("mlp")
    for step in range(50):
        critic.step()
        if step % 5 == 4:
            generator.step(torch.randn(1024, 512))


def compiled():
    trainer = Trainer("mlp", lambda model: torch.compile(model, backend="aot_eager"))
    for _ in range(40):
        trainer.step()


def two_ranks():
    join_ranks()
    trainer = Trainer("cnn", torch.nn.parallel.DistributedDataParallel)
    for _ in range(40):
        trainer.step(torch.randn(64, 3, 32, 32))


def hidden_by_the_device():
    trainer = Trainer("small")
    for _ in range(16):
        time.sleep(0.02)
        launch(10, 10)
        trainer.step()


def inference():
    trainer = Trainer("transformer")
    with torch.no_grad():
        for _ in range(150):
            trainer.loss()


def numpy_steps():
    matrix = np.random.rand(600, 600)
    for _ in range(60):
        with collector.step():
            matrix @ matrix


if __name__ == "__main__":
    main(globals())
