"""Gathers what the phases of one training leave behind, and sums it up."""

from dataclasses import dataclass, field

from shardline.records.models import FineTuning, Mode, PhaseName, Recipe, SolvedHead, Training
from shardline.training.features import Features
from shardline.training.fit import Fit
from shardline.training.held_out import Fitted, HeldOut
from shardline.training.strategies import Devices


@dataclass
class PhaseResults:
    """Filled in as the phases end; one that did not run leaves its default."""

    fits: dict[PhaseName, Fit] = field(default_factory=dict)
    features: Features | None = None
    feature_keys: list[str] = field(default_factory=list)
    solved_head: SolvedHead | None = None
    fine_tuning: FineTuning | None = None
    out_of_fold: HeldOut | None = None
    """If the model is a solved head on a frozen backbone."""

    def mode(self, recipe: Recipe) -> Mode:
        """Fine-tuning may have been dropped."""
        return "frozen" if self.out_of_fold is not None else recipe.mode

    def summary(self, recipe: Recipe, devices: Devices, key: str, fitted: Fitted) -> Training:
        """What the model's card says about its training."""
        solved, tuning = self.solved_head, self.fine_tuning
        summary = Training(
            steps=solved.iterations if solved else 0,
            head_steps=0,
            resumed_from_step=0,
            epochs=0,
            best_epoch=0,
            batch_size=recipe.batch_size,
            mode=self.mode(recipe),
            accelerator=devices.kind,
            replicas=devices.hardware.replicas,
            steps_per_execution=1,
            images_per_second=0.0,
            input_bound=None,
            validation_accuracy=solved.held_out_accuracy if solved else None,
            tensorboard=f"tensorboard/{key}",
            embedded=self.features.embedded if self.features else 0,
            backbone_runtime=self.features.runtime if self.features else None,
            solved_head=solved,
            fine_tuning=tuning,
            validation=fitted.validation,
            out_of_fold=None if self.out_of_fold is None else fitted.overall,
        )
        if not self.fits:
            return summary
        *earlier, last = self.fits.values()
        position = last.position
        images_seen = position.timed_steps * recipe.batch_size
        accuracy = position.history[position.best_epoch - 1].validation_accuracy
        return summary.replace(
            steps=position.step,
            head_steps=earlier[0].position.step if earlier else summary.steps,
            resumed_from_step=last.resumed_from_step,
            epochs=len(position.history),
            best_epoch=position.best_epoch,
            steps_per_execution=last.pacer.steps,
            images_per_second=round(images_seen / position.seconds, 1) if images_seen else 0.0,
            input_bound=last.input_bound,
            validation_accuracy=tuning.frozen_accuracy if tuning and not tuning.kept else accuracy,
        )
