"""Forecasts with inputs that are known ahead, which a model reads for one lead at a time."""
