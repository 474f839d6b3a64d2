"""What watches the loop from outside: limits, evaluations, logs, checkpoints and the display."""
