"""`make bench`: each speed target beside its peer, from one run. See docs/performance.md."""
