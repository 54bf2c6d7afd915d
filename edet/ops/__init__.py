"""Tensor operations with no parameters of their own."""
