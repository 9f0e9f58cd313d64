"""Time-to-event outcomes, with censoring and competing events. Read `analysis.py` first."""
