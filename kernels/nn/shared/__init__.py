"""What several operators of `nn` share."""
