"""Demonstrations and logged data: Minari datasets, and recording or converting to them."""
