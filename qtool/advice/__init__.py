"""Trying an environment out, to check a recipe for it or to write one."""
