"""What knows no optimizer: errors, checks and parsers of values, and torch's private APIs."""
