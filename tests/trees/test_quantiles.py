import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from skerry.federation.quantiles import compute_federated_quantiles


@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=40))
def test_quantiles_from_counts_match_numpy(values):
    values, fractions = np.sort(values), [0, 0.1, 0.5, 1]
    quantiles = compute_federated_quantiles(
        lambda edges: np.searchsorted(values, edges, "right"), fractions, len(values)
    )
    np.testing.assert_allclose(quantiles, np.quantile(values, fractions), rtol=1e-12, atol=1e-320)
