"""Many runs: their processes, here or on a cluster, their statistics, and the search."""
