"""Whose time it is: the line and the modules of each span and each sample."""
