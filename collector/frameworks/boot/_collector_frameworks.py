"""The frameworks that collector attaches to. `frameworks/registry.py` says what each must offer.

Every Python process of a job reads this as it starts, so it names modules and imports none.
"""

# The library that a job imports: what is recorded of it, and our module that attaches to it.
FRAMEWORKS = {
    "torch": ("PyTorch's operators", "collector.frameworks.pytorch.attach"),
}
