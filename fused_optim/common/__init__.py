"""What knows none of our optimizers: errors, checks and parsers of values, and torch's private APIs."""
