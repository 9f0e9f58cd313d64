"""A treatment that is an amount: how it was assigned, the outcome's surface, and their average."""
