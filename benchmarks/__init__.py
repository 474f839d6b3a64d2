"""Measurements of speed and learning that take too long for the tests. See docs/results.md."""
