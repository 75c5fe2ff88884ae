"""Finding a model's files, and reading its configuration and weights."""
