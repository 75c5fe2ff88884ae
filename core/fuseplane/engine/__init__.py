"""The engine: the scheduler chooses tokens, the block pool counts references, and the runner fills tensors."""
