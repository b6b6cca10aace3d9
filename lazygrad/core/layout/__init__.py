"""The strides and memory formats that PyTorch would give a tensor. The compiler chooses the real layout."""
