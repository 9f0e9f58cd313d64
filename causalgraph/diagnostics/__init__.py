"""Positivity, balance and calibration, from a sample and its weights or propensity scores."""
