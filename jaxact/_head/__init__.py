"""Functions of `hidden @ weights + bias` that hold only a tile of the logits at a time."""
