"""The benchmarks of learning from demonstrations and from logged data."""
