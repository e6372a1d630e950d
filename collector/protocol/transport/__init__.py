"""What both ends of a socket share: addresses, the token and TCP's settings."""
