"""The hub's HTTP routes, with one module per resource."""
