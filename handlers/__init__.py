"""The built-in nodes. They use only `collector.nodes`, as anyone else's would."""
