"""Playing an environment: the actor, the rollout and evaluation. None of it imports Keras."""
