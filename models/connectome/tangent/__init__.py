"""`tangent`: the model, its space and its fit."""
