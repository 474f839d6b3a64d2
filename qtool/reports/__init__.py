"""Figures and an HTML page from the logs of runs. No Keras and no user code is imported."""
