"""The contract of a loss."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from vstain.training.step import Step, View, ViewName


class Loss(nn.Module, ABC):
    """Reads a step and gives a scalar, which is a mean over the batch's samples.

    Its parameters train with the stage's parts, except those of its `critic`, which train on
    `critic_loss`. The recipe's `weight` is applied outside. Derived: `model` and `device`.
    """

    critic: nn.Module | None

    def __init__(self) -> None:
        super().__init__()
        self.critic = None

    @abstractmethod
    def forward(self, step: Step) -> Tensor: ...

    def critic_loss(self, step: Step) -> Tensor:
        raise NotImplementedError


class PairwiseLoss(Loss):
    """A loss that compares the two tensors of one view."""

    def __init__(self, view: ViewName = "output") -> None:
        super().__init__()
        self.view = view

    def forward(self, step: Step) -> Tensor:
        return self.compare(step.view(self.view))

    @abstractmethod
    def compare(self, view: View) -> Tensor: ...
