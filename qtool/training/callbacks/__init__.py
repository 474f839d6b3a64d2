"""The built-in callbacks: reports and logs, the display, saves, limits and evaluation.

They receive the same events as a user's callback, and also use the session's private members.
"""
