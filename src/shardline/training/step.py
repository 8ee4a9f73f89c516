"""What one step of training or validation computes, in Keras operations, for any engine."""

from dataclasses import dataclass
from typing import Any

from keras import ops

from shardline.nn import backbones, losses
from shardline.nn.losses import Tensor
from shardline.nn.variables import Variable
from shardline.records.models import Recipe
from shardline.tasks.task import Task
from shardline.training.optimizer import AdamW, Schedule


@dataclass(frozen=True)
class Objective:
    """The loss that training minimises, and the optimiser's hyperparameters."""

    task: Task
    batch_size: int
    steps: int
    learning_rate: float
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] = ()
    layer_decay: float = 1.0

    def losses(self, logits: Tensor, labels: Tensor, is_smoothed: bool = True) -> Tensor:
        """Returns each image's loss. Validation uses the same class weights, but no smoothing."""
        smoothing = self.label_smoothing if is_smoothed else 0.0
        return losses.per_image(self.task, logits, labels, smoothing, self.class_weights)


def objective_for(task: Task, recipe: Recipe, steps: int, weights: tuple[float, ...]) -> Objective:
    """Returns a recipe's objective for this number of steps and these class `weights`."""
    return Objective(
        task,
        recipe.batch_size,
        steps,
        recipe.learning_rate,
        recipe.weight_decay,
        recipe.label_smoothing,
        weights,
        recipe.layer_decay,
    )


class Step:
    """A model and its objective. An engine compiles it into a loop."""

    def __init__(self, model: Any, objective: Objective) -> None:
        self.model, self.objective = model, objective

    def new_optimizer(self) -> AdamW:
        """Returns an optimiser that is not built yet."""
        schedule = Schedule(self.objective.learning_rate, self.objective.steps)
        return AdamW(schedule, self.objective.weight_decay, self.rate_shares())

    def rate_shares(self) -> dict[int, float]:
        """Returns learning-rate multipliers by variable `id`. Any other variable has 1."""
        depths = backbones.depth_from_top(self.model).items()
        return {variable: self.objective.layer_decay**depth for variable, depth in depths}

    def other_variables(self) -> list[Variable]:
        """Returns the variables that the step reads besides the model's."""
        return []

    def loss(self, inputs: Tensor, labels: Tensor, replicas: int = 1) -> tuple[Tensor, Tensor]:
        """Returns the loss of a training batch, and its summed loss, correct answers and images.

        `replicas` is the number of parts of the global batch whose gradients will be summed.
        """
        image_losses, logits, labels = self.forward(inputs, labels)
        loss = ops.sum(image_losses) / self.objective.batch_size
        for penalty in self.model.losses:
            loss += ops.sum(ops.cast(penalty, "float32")) / replicas
        return loss, self._totals(image_losses, logits, labels)

    def forward(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs the forward pass on a training batch, and returns its losses, logits and labels."""
        logits = self.logits(inputs, training=True)
        return self.objective.losses(logits, labels), logits, labels

    def validate(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Returns the summed loss, correct answers and images of a validation batch."""
        logits = self.logits(inputs, training=False)
        image_losses = self.objective.losses(logits, labels, is_smoothed=False)
        return self._totals(image_losses, logits, labels)

    def logits(self, inputs: Tensor, training: bool) -> Tensor:
        """Returns the model's logits for a batch, in float32."""
        return ops.cast(self.model(ops.cast(inputs, "float32"), training=training), "float32")

    def _totals(self, image_losses: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        is_right = losses.is_right(self.objective.task, logits, labels)
        columns = image_losses, is_right, ~losses.is_padding(labels)
        return ops.sum(ops.stack([ops.cast(column, "float32") for column in columns]), 1)
