"""These edit the weights between steps, which needs their masters and their shards."""
