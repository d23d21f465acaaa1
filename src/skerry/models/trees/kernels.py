"""Loops over rows and bins, compiled by Numba. They skip bounds checks and release the GIL.

A row's result never depends on the other rows, and rows are only summed as integers, so results
do not depend on how rows are partitioned among owners, blocks or threads.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from skerry.training.jit import create_jit_decorator

Array = np.ndarray
SimdLanes = tuple[int, ...]
"""`range(lanes)` as a tuple, whose length Numba knows when it compiles."""
_EIGHT_LANES = tuple(range(8))
compile_kernel = create_jit_decorator(fastmath={"reassoc"}, _nrt=False)


def _define_vector_add(
    _: Any, target: Any, target_start: Any, source: Any, source_start: Any, lanes: Any
) -> Any:
    """Define a SIMD addition of `len(lanes)` values of `source` to `target`, at flat offsets."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(context.get_data_type(target.dtype), len(lanes))

        def get_vector_pointer(i: int) -> Any:
            data = context.make_array(signature.args[i])(context, builder, args[i]).data
            return builder.bitcast(builder.gep(data, [args[i + 1]]), vector.as_pointer())

        add = builder.fadd if target.dtype == types.float32 else builder.add
        total = add(
            builder.load(get_vector_pointer(0), align=4),
            builder.load(get_vector_pointer(2), align=4),
        )
        builder.store(total, get_vector_pointer(0), align=4)

    return types.void(target, types.intp, source, types.intp, lanes), generate_code


_add_lanes: Any = intrinsic(_define_vector_add)


@compile_kernel
def assign_bins(raw_inputs: Array, edges: Array, codes: Array) -> None:
    """Set `codes` to 0 for NaN, else to 1 + the number of `edges` that are at most the value.

    Each row of `edges` is padded with NaN to a power of two.
    """
    for i in range(len(raw_inputs)):
        codes[i] = 0
        # A binary search in all columns at once, with no branch to mispredict.
        for shift in range(int(np.log2(edges.shape[1])) - 1, -1, -1):
            for column in range(raw_inputs.shape[1]):
                code = codes[i, column]
                is_above = (
                    edges[column, np.uint32(code + (1 << shift) - 1)] <= raw_inputs[i, column]
                )
                codes[i, column] = code + (is_above << shift)
        for column in range(raw_inputs.shape[1]):
            codes[i, column] += raw_inputs[i, column] == raw_inputs[i, column]


@compile_kernel
def add_trees(
    codes_by_column: Array,
    roots: Array,
    depth: int,
    features: Array,
    left_children: Array,
    right_masks: Array,
    leaf_indices: Array,
    leaf_values: Array,
    nodes: Array,
    margin: Array,
) -> None:
    """Add each tree's leaf values to `margin`. `nodes` is a scratch array with an entry per row."""
    output_count = margin.shape[1]
    vectorized_count = output_count // 8 * 8
    for root in roots:
        for i in range(len(margin)):
            nodes[i] = root
        for _ in range(depth):
            for i in range(len(margin)):
                node = nodes[i]
                code = codes_by_column[features[node], i]
                nodes[i] = left_children[node] + (right_masks[node, code >> 3] >> (code & 7) & 1)
        for i in range(len(margin)):
            leaf = leaf_indices[nodes[i]]
            for output in range(0, vectorized_count, 8):
                _add_lanes(
                    margin,
                    i * output_count + output,
                    leaf_values,
                    leaf * output_count + output,
                    _EIGHT_LANES,
                )
            for output in range(vectorized_count, output_count):
                margin[i, output] += leaf_values[leaf, output]


@compile_kernel
def sum_row_squares(errors: Array, sums: Array) -> None:
    """Set `sums` to each row's sum of squared `errors`, skipping NaN."""
    for i in range(len(errors)):
        total = np.float32(0)
        for output in range(errors.shape[1]):
            error = errors[i, output]
            total += error * error if error == error else np.float32(0)
        sums[i] = total


@compile_kernel
def accumulate_mantissas(bits: Array, mantissas: Array) -> None:
    """Add the mantissas of float32 values, given as int32 `bits`, to `mantissas` by exponent."""
    for value_bits in bits:
        exponent = value_bits >> 23 & 255
        mantissa = value_bits & 0x7FFFFF | (exponent > 0) << 23
        mantissas[max(exponent, 1)] += -mantissa if value_bits < 0 else mantissa


@njit(inline="always")
def _compute_hessian(gradient: Any, hessian_factor: float) -> Any:
    # For each class, |gradient| is p or 1 - p. A factor of 0 means squared loss.
    return hessian_factor * abs(gradient) * (np.float32(1) - abs(gradient)) if hessian_factor else 1


@compile_kernel
def compute_sketches(
    gradients: Array,
    hessians: Array | None,
    row_order: Array,
    projection: Array,
    hessian_factor: float,
    weight_scale: float,
    classes: Array,
    sketches: Array,
) -> None:
    """Set `sketches` for each row in `row_order`.

    A sketch holds integers: the mean hessian, the projected gradients, then the hessian of each
    of `classes`. If `hessians` is None, they follow from the gradients.
    """
    output_count = gradients.shape[1]
    for i in row_order:
        weight = np.float32(0)
        for output in range(output_count):
            gradient = gradients[i, output]
            if hessians is None:  # Numba compiles only one branch.
                hessian = np.float32(_compute_hessian(gradient, hessian_factor))
            else:
                hessian = hessians[i, output]
            weight += hessian if gradient == gradient else np.float32(0)
        sketches[i, 0] = np.ceil(weight * weight_scale / output_count)
        for lane in range(len(classes)):
            class_hessian = _compute_hessian(gradients[i, classes[lane]], hessian_factor)
            sketches[i, 1 + len(classes) + lane] = np.ceil(class_hessian * weight_scale)
        for lane in range(len(projection)):
            total = np.float32(0)
            for output in range(output_count):
                gradient = gradients[i, output]
                observed_gradient = gradient if gradient == gradient else np.float32(0)
                total += observed_gradient * projection[lane, output]
            sketches[i, lane + 1] = np.rint(total)


@compile_kernel
def partition_rows(
    codes_by_column: Array,
    first_node: int,
    features: Array,
    left_children: Array,
    right_masks: Array,
    row_order: Array,
    scratch: Array,
    node_spans: Array,
) -> None:
    """Partition `row_order` for the nodes from `first_node`, and set their children's spans."""
    for node in range(first_node, len(left_children)):
        if left_children[node] == node:
            continue
        start, stop, column = node_spans[node, 0], node_spans[node, 1], features[node]
        left_end, right_count = np.uint64(start), np.uint64(0)
        for position in range(start, stop):
            i = row_order[position]
            code = codes_by_column[column, i]
            goes_right = np.uint64(right_masks[node, code >> 3] >> (code & 7) & 1)
            row_order[left_end] = scratch[right_count] = i
            left_end += np.uint64(1) - goes_right
            right_count += goes_right
        for position in range(right_count):
            row_order[left_end + position] = scratch[position]
        child = left_children[node]
        node_spans[child, 0], node_spans[child, 1] = start, left_end
        node_spans[child + 1, 0], node_spans[child + 1, 1] = left_end, stop


@compile_kernel
def accumulate_histograms(
    codes: Array,
    sketches: Array,
    row_order: Array,
    node_spans: Array,
    nodes: Array,
    columns: Array,
    bin_offsets: Array,
    lanes: SimdLanes,
    sums: Array,
) -> None:
    """Add the sketches of each node's rows to `sums`, by node and bin."""
    width = len(lanes)
    for slot in range(len(nodes)):
        position, stop, offset = (
            node_spans[nodes[slot], 0],
            node_spans[nodes[slot], 1],
            slot * sums.shape[1],
        )
        while position + 4 <= stop:  # Four rows at once overlap their memory latency.
            rows = (
                row_order[position],
                row_order[position + 1],
                row_order[position + 2],
                row_order[position + 3],
            )
            for j in range(len(columns)):
                column, start = columns[j], offset + bin_offsets[j]
                for i in rows:
                    _add_lanes(sums, (start + codes[i, column]) * width, sketches, i * width, lanes)
            position += 4
        for i in row_order[position:stop]:
            for j in range(len(columns)):
                bin_index = offset + bin_offsets[j] + codes[i, columns[j]]
                _add_lanes(sums, bin_index * width, sketches, i * width, lanes)


@compile_kernel
def accumulate_leaf_sums(
    gradients: Array,
    hessians: Array | None,
    row_order: Array,
    node_spans: Array,
    nodes: Array,
    hessian_factor: float,
    scales: Array,
    sums: Array,
) -> None:
    """Add every output's hessian and gradient, as integers, to `sums[node, 0 and 1]`."""
    for slot in range(len(nodes)):
        for position in range(node_spans[nodes[slot], 0], node_spans[nodes[slot], 1]):
            i = row_order[position]
            for output in range(gradients.shape[1]):
                gradient = gradients[i, output]
                if gradient == gradient:
                    if hessians is None:
                        hessian = _compute_hessian(gradient, hessian_factor)
                    else:
                        hessian = hessians[i, output]
                    sums[slot, 0, output] += np.int64(hessian * scales[0])
                    sums[slot, 1, output] += np.int64(gradient * scales[1])


@njit(error_model="numpy", fastmath={"reassoc"}, _nrt=False, forceinline=True)  # type: ignore[call-overload]
def _score_split(
    left_sums: Array, total_sums: Array, l2: float, lanes: SimdLanes, class_count: int
) -> float:
    """Return the squared gradient sum over the weight, summed over both sides of a split."""
    left_score, right_score = 0.0, 0.0
    if class_count:
        for lane in range(1, 1 + class_count):
            left_weight, right_weight = (
                left_sums[class_count + lane],
                total_sums[class_count + lane] - left_sums[class_count + lane],
            )
            left_score += float(left_sums[lane]) ** 2 / (left_weight + l2)
            right_score += float(total_sums[lane] - left_sums[lane]) ** 2 / (right_weight + l2)
        return left_score + right_score
    for lane in range(1, len(lanes)):
        left_score += float(left_sums[lane]) ** 2
        right_score += float(total_sums[lane] - left_sums[lane]) ** 2
    return left_score / (left_sums[0] + l2) + right_score / (total_sums[0] - left_sums[0] + l2)


@compile_kernel
def find_best_splits(
    histograms: Array,
    bin_offsets: Array,
    totals: Array,
    l2: float,
    min_weight: float,
    lanes: SimdLanes,
    class_count: int,
    left_sums: Array,
    gains: Array,
    best_splits: Array,
) -> None:
    """Set each node's `gains` and `best_splits`, as (column, last left bin, missing goes left).

    Bins from 1 to the last left bin go left. A node with no gain keeps its row of `best_splits`.
    """
    for node in range(len(histograms)):
        total = totals[node]
        parent_score = _score_split(total, total, l2, lanes, class_count)
        best_score = parent_score * (1 + 1e-9) + 1  # Ignore gains from rounding.
        for column in range(len(bin_offsets) - 1):
            start = bin_offsets[column]
            for missing_goes_left in range(2 if histograms[node, start, 0] else 1):
                for lane in range(len(lanes)):
                    left_sums[lane] = histograms[node, start, lane] * missing_goes_left
                for bin_index in range(start + 1, bin_offsets[column + 1]):
                    if not histograms[node, bin_index, 0]:
                        continue
                    for lane in range(len(lanes)):
                        left_sums[lane] += histograms[node, bin_index, lane]
                    if left_sums[0] < min_weight or total[0] - left_sums[0] < min_weight:
                        continue
                    score = _score_split(left_sums, total, l2, lanes, class_count)
                    if score > best_score:
                        best_score = score * (1 + 1e-12)
                        best_splits[node, 0], best_splits[node, 1], best_splits[node, 2] = (
                            column,
                            bin_index - start,
                            missing_goes_left,
                        )
        gains[node] = best_score - parent_score
