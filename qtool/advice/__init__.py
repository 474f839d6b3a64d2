"""Probing an environment, to check a recipe for it or to write one."""
