"""Designs that identify an effect without an adjustment set, or despite interference."""
