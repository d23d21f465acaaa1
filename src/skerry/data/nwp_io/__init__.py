"""Reading NWP archives from tables, grids, stored state and requests."""
