"""A single cache entry per owner for a large value that is derived from its examples."""

from collections.abc import Callable

from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.datasets.examples import Examples
from skerry.federation import OwnerContext

_CACHE_KEY = "derived from examples"


def get_derived_value[T](
    owner: OwnerContext, examples: ExamplesRef, derive: Callable[[Examples], T]
) -> T:
    """Return `derive` of the owner's `examples`, replacing any other cached derived value."""
    base, view = examples.residual_base, examples.view and examples.view.cache_key
    key = derive, examples.split, examples.target, view, None if base is None else base.tobytes()
    if owner.cache.get(_CACHE_KEY, (None,))[0] != key:
        # Evict first, so that two values are never in memory at once.
        evict_derived_value(owner)
        owner.cache[_CACHE_KEY] = key, derive(get_examples(owner, examples))
    return owner.cache[_CACHE_KEY][1]


def evict_derived_value(owner: OwnerContext) -> None:
    owner.cache.pop(_CACHE_KEY, None)
