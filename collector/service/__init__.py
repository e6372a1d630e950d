"""The trio service: listener, dispatcher, and what handler nodes are given."""
