"""Learns the graph of a decode step by running a model's own code on stand-ins.

Weights and activations are CPU tensors of zeros, so a trace reads no weight and starts no kernel, while masks and
positions are real. Tensors are followed by their storage, which makes every view free.
"""
