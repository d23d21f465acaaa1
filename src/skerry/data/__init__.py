"""Read files and data frames into validated tables, one per owner."""

from skerry.data.reader import read_dataset

__all__ = ["read_dataset"]
