"""One folder for each family of ops, beside the parts that they share."""
