"""Who benefits: conditional average treatment effects (CATE), their evaluation, and policies."""
