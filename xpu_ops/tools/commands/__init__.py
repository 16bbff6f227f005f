"""The commands that run a model: chat, generate, run and serve."""
