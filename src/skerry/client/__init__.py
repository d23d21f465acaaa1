"""The hub's client, for nodes, the command line and Python."""
