"""What a run stores (its folder, checkpoints, state and logs), and using a stored agent."""
