"""`qtool screen calibrate`: records a game, proposes its recipe, and tries it."""
