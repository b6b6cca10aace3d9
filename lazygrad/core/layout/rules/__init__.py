"""Rule tables for the strides that PyTorch gives to views and to the results of operations."""
