"""The run folder: writing it, recovering it and reading it. `docs/run-folder.md` has the format."""
