"""Reads other tools' traces, and sends them to the service like any client."""
