"""The training loop, its assembly from a recipe, and the callbacks that drive a run."""
