"""Mediation, plans of several treatments, treatments over time, and the ID algorithm's formula."""
