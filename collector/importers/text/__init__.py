"""Reads users' JSON and CSV files, however they were saved or damaged."""
