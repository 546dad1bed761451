"""PyTorch functions as kernels. PyTorch is imported when the first one is made."""
