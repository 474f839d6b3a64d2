"""Experiments and hyperparameter searches: many runs, on this machine or on a cluster."""
