"""Examples, their schemas, and the splits and scalers that tasks share."""
