"""The estimation pipeline, and the methods that adjust for covariates."""
