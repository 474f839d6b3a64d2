"""The conformance kit: what every plugin must get right, as checks that give the fix."""
