"""What flows from an environment to the learner, and where it is kept. NumPy only.

Shapes use one legend: K updates, B batch, N copies, n rows (some of the copies, or any
observations), A actions, H history.
"""
