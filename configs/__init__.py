"""The default configuration and the systemd unit, shipped as package data."""
