"""A small, working plugin of each category. `qtool plugins new` copies these files as they are."""
