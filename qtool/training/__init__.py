"""The one training loop, its assembly from a recipe, and evaluation."""
