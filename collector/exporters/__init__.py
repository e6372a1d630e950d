"""Writes a dataset in formats that other tools open."""
