"""`__torch_function__`: lets subclasses of `Tensor`, other types and modes take over public operations.

`entries` makes the public functions, `routes` take their calls to `protocol`, which decides who handles them, and
`redirection` keeps calls off the routes while no subclass or mode exists. `conventions` has PyTorch's special cases.
"""
