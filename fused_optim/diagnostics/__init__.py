"""What shows a user how an optimizer is set up, and whether that works."""
