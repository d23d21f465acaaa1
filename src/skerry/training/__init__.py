"""Federated training of networks.

A method has up to three components: the local training rule (`LocalTrainer`), the aggregation of
updates (`MeanAggregator`), and the update of the shared weights (`ServerOptimizer`).
"""

from pkgutil import resolve_name

from skerry.errors import SkerryError, format_list, format_suggestion

METHODS: dict[str, str] = {
    "fedavg": "skerry.training.local_updates:LocalTrainer",
    "fedprox": "skerry.training.local_updates:FedProx",
    "scaffold": "skerry.training.local_updates:Scaffold",
    "fedsvrg": "skerry.training.local_updates:FedSvrg",
    "ditto": "skerry.training.local_updates:Ditto",
    "pfedme": "skerry.training.local_updates:PFedMe",
    "fedkd": "skerry.training.local_updates:FedKd",
    "trimmed-mean": "skerry.training.aggregators:TrimmedMeanAggregator",
    "median": "skerry.training.aggregators:MedianAggregator",
    "krum": "skerry.training.aggregators:KrumAggregator",
    "round-robin": "skerry.training.aggregators:RoundRobinAggregator",
    "fedadam": "skerry.training.server_optimizers:FedAdam",
    "fedyogi": "skerry.training.server_optimizers:FedYogi",
    "fedadagrad": "skerry.training.server_optimizers:FedAdagrad",
}
"""Class paths by method name. A class replaces the component that it derives from.

They are paths so that importing this package does not import PyTorch.
"""


def get_method_component[T](method: str, base_class: type[T]) -> type[T]:
    """Return the subclass of `base_class` that `method` names, or else `base_class` itself.

    `method` may join several names, as in fedprox+fedadam.
    """
    matches: dict[str, type[T]] = {}
    for name in map(str.strip, method.split("+")):
        if name not in METHODS:
            raise SkerryError(
                f"Networks have no method {name!r}.{format_suggestion(name, METHODS)} "
                f"Their methods are {format_list(METHODS)}."
            )
        if issubclass(component := resolve_name(METHODS[name]), base_class):
            matches[name] = component
    if len(matches) > 1:
        raise SkerryError(f"The methods {' and '.join(matches)} do the same job. Choose one.")
    return next(iter(matches.values()), base_class)
