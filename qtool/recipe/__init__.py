"""Turns TOML into validated, frozen settings. Nothing here imports Keras."""
