"""Forward and backward kernels of LSTM and GRU layers. Axes are owner, step, unit and example.

An LSTM's gates are input, forget, candidate and output, and `states` holds its cell state. A GRU's
are reset, update, candidate and the candidate's hidden term, and `states` holds its hidden state.
"""

import numpy as np
from numba import njit

from skerry.training.jit import create_jit_decorator

Array = np.ndarray
_compile_kernel = create_jit_decorator(fastmath={"contract"})
_compile_inline = njit(inline="always")
_ONE, _HALF, _TANH_SATURATION = np.float32(1), np.float32(0.5), np.float32(9)


def _compute_tanh_coefficients(depth: int) -> tuple[tuple[np.float32, ...], ...]:
    """Return the numerator and denominator of tanh(x) / x as polynomials in x squared.

    They come from its continued fraction, truncated at `depth`.
    """
    numerator, denominator = np.poly1d([0.0]), np.poly1d([1.0])
    for odd in range(2 * depth - 1, 0, -2):
        numerator, denominator = denominator, odd * denominator + np.poly1d([1, 0]) * numerator
    return tuple(
        tuple((polynomial.coeffs / denominator.coeffs[-1]).astype("f4"))
        for polynomial in (numerator, denominator)
    )


_TANH_NUMERATOR, _TANH_DENOMINATOR = _compute_tanh_coefficients(13)


@_compile_inline
def _approximate_tanh(x: np.float32) -> np.float32:
    """Return tanh(`x`) to float32 precision. Unlike the C library's tanh, it vectorises."""
    x = min(max(x, -_TANH_SATURATION), _TANH_SATURATION)
    square, numerator, denominator = x * x, np.float32(0), np.float32(0)
    for k in range(len(_TANH_NUMERATOR)):
        numerator, denominator = (
            numerator * square + _TANH_NUMERATOR[k],
            denominator * square + _TANH_DENOMINATOR[k],
        )
    return x * numerator / denominator


@_compile_inline
def _copy_array(source: Array, target: Array) -> None:
    values, flat_target = source.reshape(-1), target.reshape(-1)
    for i in range(len(values)):
        flat_target[i] = values[i]


@_compile_inline
def _add_array(source: Array, target: Array) -> None:
    values, flat_target = source.reshape(-1), target.reshape(-1)
    for i in range(len(values)):
        flat_target[i] += values[i]


@_compile_inline
def _apply_sigmoid(values: Array) -> None:
    for i in range(len(values)):
        values[i] = _HALF + _HALF * _approximate_tanh(_HALF * values[i])


@_compile_kernel
def run_forward_pass(
    x: Array, weights: Array, gate_inputs: Array, gates: Array, states: Array, is_gru: bool
) -> None:
    """Fill `gate_inputs` ([x, h, 1]), `states` and `gates`, starting from the values at step 0."""
    owner_count, steps, input_size, _ = x.shape
    for owner in range(owner_count):
        z = gate_inputs[owner]
        for t in range(steps):
            _copy_array(x[owner, t], z[t, :input_size])
            g = np.dot(weights[owner], z[t], gates[owner, t]).reshape(4, -1)
            gate1, gate2, candidate, gate4 = g[0], g[1], g[2], g[3]
            old, new = states[owner, t].reshape(-1), states[owner, t + 1].reshape(-1)
            hidden = z[t + 1, input_size:-1].reshape(-1)
            _apply_sigmoid(g[:2].reshape(-1))
            if is_gru:
                for i in range(len(old)):
                    candidate[i] = _approximate_tanh(candidate[i] + gate1[i] * gate4[i])
                for i in range(len(old)):
                    new[i] = candidate[i] + gate2[i] * (old[i] - candidate[i])
                _copy_array(new, hidden)
                continue
            _apply_sigmoid(gate4)
            for i in range(len(old)):
                candidate[i] = _approximate_tanh(candidate[i])
            for i in range(len(old)):
                new[i] = gate2[i] * old[i] + gate1[i] * candidate[i]
            for i in range(len(old)):
                hidden[i] = gate4[i] * _approximate_tanh(new[i])


@_compile_kernel
def run_backward_pass(
    output_gradients: Array,
    weights: Array,
    gate_inputs: Array,
    gates: Array,
    states: Array,
    x_gradient: Array,
    weight_gradient: Array,
    h_gradient: Array,
    state_gradient: Array,
    is_gru: bool,
) -> None:
    """Propagate `h_gradient` and `state_gradient` from the last step to the first.

    It accumulates into `weight_gradient`. `x_gradient` receives only as many of the last input
    features as fit in it.
    """
    owner_count, steps, hidden_size, _ = output_gradients.shape
    input_size = x_gradient.shape[2]
    weight_columns = np.empty((weights.shape[1], input_size + hidden_size), np.float32)
    gate_gradient = np.empty_like(gates[0, 0])
    z_gradient = np.empty_like(gate_inputs[0, 0, : input_size + hidden_size])
    product, d = np.empty_like(weights[0]), gate_gradient.reshape(4, -1)
    d1, d2, d3, d4 = d[0], d[1], d[2], d[3]
    for owner in range(owner_count):
        for unit in range(len(weight_columns)):
            _copy_array(
                weights[owner, unit, -1 - input_size - hidden_size : -1], weight_columns[unit]
            )
        dh, dc = h_gradient[owner].reshape(-1), state_gradient[owner].reshape(-1)
        for t in range(steps - 1, -1, -1):
            g = gates[owner, t].reshape(4, -1)
            gate1, gate2, candidate, gate4 = g[0], g[1], g[2], g[3]
            old, new = states[owner, t].reshape(-1), states[owner, t + 1].reshape(-1)
            _add_array(output_gradients[owner, t], dh)
            # Separate loops, because LLVM does not vectorise a loop over many arrays.
            if is_gru:
                _add_array(dh, dc)
                for i in range(len(dc)):
                    d2[i] = dc[i] * (old[i] - candidate[i]) * gate2[i] * (_ONE - gate2[i])
                for i in range(len(dc)):
                    d3[i] = dc[i] * (_ONE - gate2[i]) * (_ONE - candidate[i] * candidate[i])
                for i in range(len(dc)):
                    d4[i] = d3[i] * gate1[i]
                    d1[i] = d4[i] * gate4[i] * (_ONE - gate1[i])
            else:
                for i in range(len(dc)):
                    cell_tanh, tanh_gradient = _approximate_tanh(new[i]), dh[i] * gate4[i]
                    d4[i] = tanh_gradient * cell_tanh * (_ONE - gate4[i])
                    dc[i] += tanh_gradient * (_ONE - cell_tanh * cell_tanh)
                for i in range(len(dc)):
                    d1[i] = dc[i] * candidate[i] * gate1[i] * (_ONE - gate1[i])
                for i in range(len(dc)):
                    d2[i] = dc[i] * old[i] * gate2[i] * (_ONE - gate2[i])
                for i in range(len(dc)):
                    d3[i] = dc[i] * gate1[i] * (_ONE - candidate[i] * candidate[i])
            for i in range(len(dc)):
                dc[i] *= gate2[i]
            _add_array(
                np.dot(gate_gradient, gate_inputs[owner, t].T, product), weight_gradient[owner]
            )
            np.dot(weight_columns.T, gate_gradient, z_gradient)
            _copy_array(z_gradient[:input_size], x_gradient[owner, t])
            _copy_array(z_gradient[input_size:], dh)
