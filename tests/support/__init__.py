"""What the tests share: tiny checkpoints, ways to read logits, and probes of the cache."""
