"""The primitive that stands for a row operation, and the choice of its route at lowering."""
