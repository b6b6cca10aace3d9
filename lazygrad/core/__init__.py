"""What a tensor is made of: storage, views and strides, gradient history, and the means to define an operation."""
