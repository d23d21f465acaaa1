"""Networks: PyTorch modules, trained for many owners at once."""

# Imported here so that reading a stored model finds its record type without importing PyTorch.
from skerry.models.networks.fitted_network import FittedNetwork

__all__ = ["FittedNetwork"]
