"""Private: runs the engine's jobs on a transformers model. It knows no text."""
