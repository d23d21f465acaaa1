"""Autoregressive rollout of a network that predicts the scaled change over one step."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from skerry.datasets.grid.examples import RolloutTrainingExamples, compute_loss_scale
from skerry.datasets.grid.normalization import StepFunction
from skerry.models.grids.space import GridModule
from skerry.storage.serialization import Arrays
from skerry.training.learner import Learner


class Rollout(nn.Module):
    def __init__(
        self, network: GridModule, tendency_scales: np.ndarray, target_count: int, steps: int
    ) -> None:
        """`tendency_scales` is the typical change over one step, by channel and grid row."""
        super().__init__()
        self.network, self.steps = network, steps
        self.change: Tensor
        self.scale: Tensor
        loss_scale = compute_loss_scale(tendency_scales, target_count)
        self.register_buffer("change", torch.tensor(tendency_scales[..., None]), persistent=False)
        self.register_buffer("scale", torch.tensor(loss_scale), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map the inputs of `RolloutTrainingExamples` to their targets."""
        space = self.network.space
        frames, *extras_by_step, sqrt_area, corner = x.split(
            [space.history * space.output_channel_count, *[space.extras] * self.steps, 1, 2], 1
        )
        top, left = map(int, corner[0, :, 0, 0])
        frames, observed_mask = _fill_missing_values(frames.unflatten(1, (space.history, -1)))
        for extras in extras_by_step:
            history = frames[:, -space.history :]
            next_frame = self._compute_next_frame(history, extras, top, left) * observed_mask
            frames = torch.cat([frames, next_frame[:, None]], 1)
        cell_scale = self.scale[:, top : top + x.shape[2]] * sqrt_area
        return frames[:, space.history :] * cell_scale[:, None]

    def predict_next_frame(
        self, frames: np.ndarray, extras: np.ndarray, top: int, left: int
    ) -> np.ndarray:
        device = self.change.device
        history, _ = _fill_missing_values(torch.from_numpy(frames).to(device))
        frame = self._compute_next_frame(history, torch.from_numpy(extras).to(device), top, left)
        # A diverging rollout gets a bad score, and must not overflow and end the run.
        return frame.clamp(-1e4, 1e4).cpu().numpy()

    def get_coverage_masks(self, examples: RolloutTrainingExamples) -> Arrays:
        masks = self.network.get_coverage_masks(*examples.box)
        return {f"network.{name}": mask.cpu().numpy() for name, mask in masks.items()}

    def _compute_next_frame(self, frames: Tensor, extras: Tensor, top: int, left: int) -> Tensor:
        change, last = self.change[:, top : top + frames.shape[3]], frames[:, -1]
        x = torch.cat([(frames.diff(dim=1) / change[None, None]).flatten(1, 2), last, extras], 1)
        return last + change * self.network(x, top, left)


def _fill_missing_values(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Replace NaN in `frames` by the last frame's value or 0. Also return that frame's mask."""
    last = frames[:, -1:]
    observed_mask = ~last.isnan()
    return torch.where(frames.isnan(), last, frames).where(observed_mask, 0), observed_mask[:, 0]


@contextmanager
def load_step_function(learner: Learner, vectors: Arrays) -> Iterator[StepFunction]:
    """Yield the one-step predictor of the learner's module, with `vectors` loaded."""
    with learner.use_vectors(**vectors) as module:
        assert isinstance(module, Rollout)
        yield module.predict_next_frame
