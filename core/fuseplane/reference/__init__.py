"""The plain PyTorch cache and weights that serve wherever no backend does."""
