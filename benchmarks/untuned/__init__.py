"""Learning environments with no recipe: `python -m benchmarks.untuned`."""
