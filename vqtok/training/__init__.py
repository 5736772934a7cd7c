"""Making a model: recipe, data, loop and checkpoints."""
