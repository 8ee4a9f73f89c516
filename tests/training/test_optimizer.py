import keras
import numpy as np
import pytest
import tensorflow as tf

from shardline.training.optimizer import AdamW, Schedule


def test_the_learning_rate_warms_up_and_then_decays_to_zero():
    rates = [float(Schedule(0.5, 100)(step)) for step in range(101)]
    assert 0 < rates[0] < 0.06
    assert (max(rates), rates[10], rates[55], rates[100]) == pytest.approx(
        (0.5, 0.5, 0.25, 0), abs=1e-6
    )


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_the_updates_are_those_of_keras_s_adamw(decay):
    reference = keras.optimizers.AdamW(Schedule(0.1, 30), weight_decay=decay)
    reference.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])

    def trained(by):
        random = np.random.default_rng(0)
        variables = [
            keras.Variable(random.normal(size=5), dtype="float32", name=name)
            for name in ("kernel", "bias", "gamma")
        ]
        for _ in range(30):
            by.apply([tf.constant(random.normal(size=5), tf.float32) for _ in variables], variables)
        return np.array([variable.numpy() for variable in variables])

    ours = trained(AdamW(Schedule(0.1, 30), decay, {}))
    np.testing.assert_allclose(ours, trained(reference), atol=1e-5)
