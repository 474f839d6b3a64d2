"""An auxiliary loss: the features must also predict the reward and the next features."""

from typing import Any

from pydantic import Field

from qtool.plugin import (
    Agent,
    Batch,
    Count,
    Loss,
    Metric,
    NetworkCall,
    Options,
    OutputLayer,
    Tensor,
)


class PredictiveOptions(Options):
    weight: float = Field(default=0.5, ge=0)
    """The weight of the prediction loss."""
    width: Count = Field(default=64, le=4096)
    """The number of hidden units in the predictor."""


class Predictive(Agent):
    """Q-learning whose features also learn from steps without a reward."""

    Options = PredictiveOptions
    glossary = {"prediction_loss": Metric(help="The error in the reward and the next features.")}

    def head(self, features: Tensor, output: OutputLayer) -> dict[str, Tensor]:
        import keras

        size, actions = features.shape[-1], self.setup.spaces.actions.count
        hidden = keras.layers.Dense(self.options.width, "relu")
        self._predictor = keras.Sequential(
            [keras.Input((size + actions,)), hidden, keras.layers.Dense(1 + size)]
        )
        return super().head(features, output)

    def extra_layers(self) -> list[Any]:
        return [self._predictor]

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        from keras import ops

        assert batch.successors is not None
        assert batch.discounts is not None
        now, then = online(batch.observations, training=True), target(batch.successors)
        taken = ops.one_hot(batch.actions, now["q"].shape[-1])
        chosen = ops.sum(now["q"] * taken, axis=-1)
        masks = batch.successors.masks
        following = then["q"] if masks is None else ops.where(masks, then["q"], -1e30)
        errors = batch.rewards + batch.discounts * ops.max(following, axis=-1) - chosen

        predicted = self._predictor(ops.concatenate([now["features"], taken], axis=-1))
        gaps = _direction(predicted[:, 1:]) - _direction(then["features"])
        has_a_successor = ops.cast(batch.discounts > 0, "float32")
        prediction = ops.square(predicted[:, 0] - batch.rewards)
        prediction += has_a_successor * ops.sum(ops.square(gaps), axis=-1)
        return Loss(
            losses=ops.square(errors) + self.options.weight * prediction,
            errors=errors,
            metrics={"mean_q": chosen, "prediction_loss": prediction},
        )


def _direction(features: Tensor) -> Tensor:
    """Normalise features, or they would shrink to 0 to be easy to predict."""
    from keras import ops

    return features * ops.rsqrt(ops.sum(ops.square(features), axis=-1, keepdims=True) + 1e-6)
