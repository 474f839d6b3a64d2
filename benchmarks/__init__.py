"""Speed and long learning, which do not belong in the tests. See docs/results.md."""
