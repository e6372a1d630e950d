"""By this folder, `collector run` tells our package from a job's own `collector`."""
