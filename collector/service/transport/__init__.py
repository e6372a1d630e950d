"""The service's sockets, and the peers that connect to them."""
