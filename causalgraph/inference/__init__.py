"""From estimates and their influence function to a covariance and a confidence interval."""
