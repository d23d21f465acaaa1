"""Methods that add one tree per round, from summed histograms or at one owner at a time."""

import math
from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from skerry.datasets.example_refs import ExamplesRef, get_examples
from skerry.federation import Federation, LoggedRoundState, OwnerContext, Step, create_rng, step
from skerry.models.trees import steps
from skerry.models.trees.exact_sums import decode_exact_sum
from skerry.models.trees.forest import parse_tree_reply
from skerry.models.trees.records import BoostingSetup, Forest, TreePlan
from skerry.models.trees.row_blocks import get_boosting_state
from skerry.models.trees.tree_builder import TreeBuilder, sample_tree_plan
from skerry.storage.records import Record, get_field_values
from skerry.storage.serialization import Arrays

_MIN_RELATIVE_IMPROVEMENT = 1e-3
"""The decrease in validation loss that resets the early-stopping patience."""


class BoostingLogEntry(Record, id="trees.log_entry"):
    loss: float
    """The validation loss before `tree` was added."""
    tree: Forest | None = None
    """None in the last round, which only evaluates."""


class BoostingState(LoggedRoundState[BoostingLogEntry], id="trees.boosting_state"):
    tree_count: int = 0
    last_tree: Forest | None = None
    gradient_bound: float
    """An upper bound on the mean norm of the rows' gradients."""
    best_tree_count: int = 0
    best_loss: float = math.inf
    improved_tree_count: int = 0
    """The tree count at the last improvement by at least `_MIN_RELATIVE_IMPROVEMENT`."""
    improved_loss: float = math.inf
    trees_per_pass: dict[str, int] | None = None
    """For round-robin, the number of trees that each owner grows in one pass over the owners."""
    error_scale: float = 0
    """Under the absolute loss, the latest training MAE."""

    def get_validation_loss(self) -> float | None:
        return self.entry.loss if self.entry else None


@dataclass(frozen=True)
class HistogramBoosting:
    """Each round evaluates the trees so far and grows another, and logs both."""

    setup: BoostingSetup
    max_tree_count: int
    patience: int

    @property
    def rounds(self) -> int:
        return self.max_tree_count + 1

    def initialize_state(self, federation: Federation) -> BoostingState:
        federation.sum(steps.reset_boosting_state, {"setup": self.setup})
        losses = federation.sum(steps.compute_losses, {"tree_count": 0, "last_tree": None})
        return BoostingState(
            gradient_bound=self._compute_gradient_bound(losses),
            error_scale=self._compute_error_scale(losses),
        )

    def run_round(self, federation: Federation, state: BoostingState) -> BoostingState:
        if self.setup.objective:
            state, plan = self._evaluate_and_plan(federation, state)
            if state.done:
                return state
            builder = TreeBuilder(federation.sum, self.setup, plan, include_losses=False)
            return _append_tree(state, builder.grow_tree())
        # The current losses arrive with the root histogram, so widen the previous bound instead.
        last_tree, gradient_bound = state.last_tree, state.gradient_bound
        if last_tree is not None and self.setup.loss == "squared":
            leaf_norms = np.linalg.norm(last_tree.leaf_values.astype(float), axis=1)
            gradient_bound += float(leaf_norms.max())
        plan = sample_tree_plan(self.setup, state.tree_count, last_tree, gradient_bound)
        builder = TreeBuilder(federation.sum, self.setup, plan, include_losses=True)
        state = self._update_early_stopping(state, builder.root_reply)
        return state if state.done else _append_tree(state, builder.grow_tree())

    def _evaluate_and_plan(
        self, federation: Federation, state: BoostingState, min_patience: int = 0
    ) -> tuple[BoostingState, TreePlan]:
        """Sum the losses in a round trip of their own, and plan the next tree with exact bounds."""
        setup, tree_count, last_tree = self.setup, state.tree_count, state.last_tree
        args = {"tree_count": tree_count, "last_tree": last_tree}
        if not setup.objective:
            losses = federation.sum(steps.compute_losses, args)
            state = self._update_early_stopping(state, losses, min_patience)
            return state, sample_tree_plan(setup, tree_count, last_tree, state.gradient_bound)
        error_scale = state.error_scale
        totals = federation.sum(steps.compute_derivative_sums, {**args, "error_scale": error_scale})
        means = (decode_exact_sum(totals["derivatives"]) / self._retained_row_count).clip(1e-20)
        plan = sample_tree_plan(setup, tree_count, last_tree, *means.tolist())
        state = replace(state, error_scale=self._compute_error_scale(totals))
        state = self._update_early_stopping(state, totals, min_patience)
        return state, replace(plan, error_scale=error_scale)

    @property
    def _retained_row_count(self) -> float:
        return self.setup.row_count * self.setup.hyperparameters.retained_fraction

    def _compute_error_scale(self, losses: Arrays) -> float:
        if not self.setup.objective:
            return 0
        cell_count = self._retained_row_count * len(self.setup.base_margin)
        return float(decode_exact_sum(losses["train"]) / cell_count)

    def _update_early_stopping(
        self, state: BoostingState, losses: Arrays, min_patience: int = 0
    ) -> BoostingState:
        """Return `state` with the validation loss in `losses` logged, and `done` set."""
        setup, tree_count = self.setup, state.tree_count
        cell_count = setup.validation_cell_count * setup.hyperparameters.retained_fraction
        loss = float(decode_exact_sum(losses["valid"])) / max(cell_count, 1)
        keeps_all_trees = not (tree_count and cell_count and self.patience)
        is_best = keeps_all_trees or loss < state.best_loss
        is_improved = keeps_all_trees or loss < state.improved_loss * (
            1 - _MIN_RELATIVE_IMPROVEMENT
        )
        improved_tree_count = tree_count if is_improved else state.improved_tree_count
        # The patience is shorter if the loss stopped improving after few trees.
        patience = max(min(self.patience, 10 + improved_tree_count // 2), min_patience, 1)
        return replace(
            state,
            gradient_bound=self._compute_gradient_bound(losses),
            entry=BoostingLogEntry(loss=loss),
            best_tree_count=tree_count if is_best else state.best_tree_count,
            best_loss=loss if is_best else state.best_loss,
            improved_tree_count=improved_tree_count,
            improved_loss=loss if is_improved else state.improved_loss,
            done=tree_count == self.max_tree_count or tree_count - improved_tree_count >= patience,
        )

    def _compute_gradient_bound(self, losses: Arrays) -> float:
        if self.setup.loss != "squared":
            return 2**0.5
        return float(np.sqrt(decode_exact_sum(losses["train"]) / self.setup.row_count))


@dataclass(frozen=True)
class RoundRobinBoosting(HistogramBoosting):
    """Owners grow trees locally in random order, each in proportion to its row count."""

    def initialize_state(self, federation: Federation) -> BoostingState:
        # The counts do not depend on the residual base, so it is not sent.
        examples = replace(self.setup.examples, residual_base=None)
        replies = federation.gather(count_examples, {"examples": examples})
        counts = {owner: int(r["row_count"]) for owner, r in replies.items() if r["row_count"] > 0}
        mean_count = sum(counts.values()) / len(counts)
        trees_per_pass = {owner: max(1, round(2 * n / mean_count)) for owner, n in counts.items()}
        return replace(super().initialize_state(federation), trees_per_pass=trees_per_pass)

    def run_round(self, federation: Federation, state: BoostingState) -> BoostingState:
        setup, tree_count, trees_per_pass = self.setup, state.tree_count, state.trees_per_pass
        assert trees_per_pass
        pass_length = sum(trees_per_pass.values())
        state, plan = self._evaluate_and_plan(federation, state, min_patience=2 * pass_length)
        if state.done:
            return state
        pass_index, position = divmod(tree_count, pass_length)
        order = create_rng(setup.seed, "pass", pass_index).permutation(sorted(trees_per_pass))
        owner = [str(name) for name in order for _ in range(trees_per_pass[name])][position]
        reply = federation.gather(grow_local_tree, {"plan": plan}, among=[owner])[owner]
        return _append_tree(
            state, parse_tree_reply(reply, setup.bins, len(setup.base_margin), owner)
        )


def _append_tree(state: BoostingState, tree: Forest) -> BoostingState:
    assert state.entry
    entry = BoostingLogEntry(loss=state.entry.loss, tree=tree)
    return replace(state, tree_count=state.tree_count + 1, last_tree=tree, entry=entry)


@step(id="trees.count_examples", discloses="its number of rows")
def count_examples(owner: OwnerContext, examples: ExamplesRef) -> dict[str, int]:
    return {"row_count": len(get_examples(owner, examples))}


@step(id="trees.grow_local_tree", discloses="trees grown on its own rows")
def grow_local_tree(owner: OwnerContext, plan: TreePlan) -> Mapping[str, ArrayLike]:
    def run_step_locally(local_step: Step, args: Mapping[str, object]) -> Arrays:
        ((_, stacked_reply),) = local_step.run([owner], **args)
        return {name: values[0].astype(np.int64) for name, values in stacked_reply.items()}

    builder = TreeBuilder(
        run_step_locally, get_boosting_state(owner).setup, plan, include_losses=False
    )
    return get_field_values(builder.grow_tree())
