"""Difference in differences, with one start or several (Callaway and Sant'Anna 2021)."""
