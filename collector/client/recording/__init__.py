"""Turns spans, steps, rows and dumps into records in the client's memory."""
