"""Traces in Chrome's JSON format, from Kineto, msprof, JAX and others."""
