"""The task in which each image belongs to exactly one class."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from typing_extensions import override

from shardline.records.answers import Guess
from shardline.records.datasets import TaskName
from shardline.records.evaluations import Metrics
from shardline.sources.example import Example
from shardline.tasks.task import Answer, Pair, Probabilities, Task, Tensor


class SingleLabel(Task):
    """A softmax over the classes, trained by cross-entropy and judged by accuracy."""

    name: TaskName = "single_label"
    padding = -1

    @override
    def classes(self, labels: Iterable[str]) -> list[str]:
        return sorted(labels)

    @override
    def encode(self, label: str, numbers: Mapping[str, int]) -> int:
        return numbers[label]

    @override
    def balancing_weights(self, counts: Sequence[int]) -> tuple[float, ...]:
        return tuple(sum(counts) / (len(counts) * max(1, count)) for count in counts)

    @override
    def losses(
        self, logits: Tensor, labels: Tensor, smoothing: float, class_weights: Sequence[float]
    ) -> Tensor:
        import tensorflow as tf

        count = logits.shape[-1]
        targets = tf.one_hot(labels, count, 1 - smoothing + smoothing / count, smoothing / count)
        losses = tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=logits, labels=targets).loss
        if class_weights:
            losses *= tf.gather(class_weights, tf.maximum(labels, 0))
        return tf.where(labels == self.padding, 0.0, losses)

    @override
    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        import tensorflow as tf

        return tf.argmax(logits, -1, tf.int32) == labels

    @override
    def outputs(self, logits: Tensor, classes: Sequence[str]) -> dict[str, Tensor]:
        import tensorflow as tf

        names = tf.constant(classes)
        return {
            "label": tf.gather(names, tf.argmax(logits, -1)),
            "probabilities": tf.nn.softmax(tf.cast(logits, tf.float32)),
            # Repeated for each image: TensorFlow Serving's row format splits every output by row.
            "classes": tf.tile(names[None], (tf.shape(logits)[0], 1)),
        }

    @override
    def guesses(
        self, probabilities: Probabilities, classes: Sequence[str], count: int
    ) -> list[Guess]:
        return [
            Guess(label=classes[number], probability=float(probabilities[number]))
            for number in np.argsort(-probabilities, kind="stable")[:count]
        ]

    @override
    def answers(
        self,
        scored: Iterable[tuple[Example, Probabilities]],
        classes: Sequence[str],
        subsets: Sequence[Sequence[str]] = (),
    ) -> dict[str, Answer]:
        numbers = {name: number for number, name in enumerate(classes)}
        columns = [np.array([numbers[name] for name in subset], int) for subset in subsets]
        answers = {}
        for image, probabilities in scored:
            best, true = int(probabilities.argmax()), numbers.get(image.label)
            likelihood, rank = 0.0, 0
            if true is not None:  # Ties go to the first class, as they do in `argmax`.
                likelihood = float(probabilities[true])
                ties = (probabilities[:true] == likelihood).sum()
                rank = 1 + int((probabilities > likelihood).sum() + ties)
            among = tuple(classes[c[probabilities[c].argmax()]] if c.size else "" for c in columns)
            answers[image.id] = Answer(
                image,
                classes[best],
                best == true,
                float(probabilities[best]),
                likelihood,
                rank,
                among,
            )
        return answers

    @override
    def metrics(self, answers: Sequence[Answer], classes: Sequence[str]) -> Metrics:
        from shardline.tasks import single_label_metrics  # It imports scikit-learn.

        return single_label_metrics.compute(answers, classes)

    @override
    def pair(self, challenger: Answer, subset: int, rival: Answer) -> Pair:
        label = rival.image.label
        return Pair(challenger.among[subset] == label, rival.among[0] == label)
