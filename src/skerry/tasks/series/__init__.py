"""What the forecast and impute tasks share: station series at a common frequency, split by time."""
