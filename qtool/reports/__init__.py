"""Figures and a page from the logs of runs. It imports no Keras and runs none of a user's code."""
