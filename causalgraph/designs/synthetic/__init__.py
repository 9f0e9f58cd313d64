"""Synthetic control and synthetic difference in differences, with permutation inference."""
