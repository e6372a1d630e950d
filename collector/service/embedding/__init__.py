"""The service on a thread of its own, inside an application's process."""
