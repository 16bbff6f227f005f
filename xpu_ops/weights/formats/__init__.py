"""Reading and writing the checkpoint formats that others defined. Each becomes the one form of weights/form.py."""
