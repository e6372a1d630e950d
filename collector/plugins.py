"""Fills a registry by importing every file of a package, so that a new one needs no listing."""

import importlib
import pkgutil
import sys


def import_all(package: str) -> None:
    """Imports a package's modules and those of its subpackages, in the order of their names."""
    for module in pkgutil.walk_packages(sys.modules[package].__path__, f"{package}."):
        importlib.import_module(module.name)
