"""The reference model, with a place to plant a fault in its third layer."""

import torch

import collector


class Planted(torch.nn.Module):
    def __init__(self, inner, fault):
        super().__init__()
        self.inner, self.fault, self.calls = inner, fault, 0

    def forward(self, x):
        self.calls += 1
        return self.fault(self.inner(x)) if self.calls > 1 else self.inner(x)


def train(fault=None, *, count=3, change=None, batch=None, mask=None, scaler=None, **options):
    """The loss and the run. The fault acts from step 1; `batch` may change each step's."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    if fault is not None:
        model.layers[2].linear1 = Planted(model.layers[2].linear1, fault)
    if change is not None:
        change(model)
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(2, 8, 32)

    def loop():
        for step in range(count):
            with collector.step():
                optimizer.zero_grad()
                given = batch(data.clone(), step) if batch else data
                loss = model(given, mask=mask and mask()).pow(2).mean()
                if scaler is None:
                    loss.backward()
                    optimizer.step()
                else:
                    scaler.scale(loss).backward()
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                    scaler.step(optimizer)
                    scaler.update()
        return loss.item()

    if not options:
        return loop(), None
    with collector.profile(**options) as profile:
        loss = loop()
    return loss, profile.run
