"""Archives of numerical weather predictions (NWP): issued forecasts by site, run and lead."""
