"""What is known of PyTorch's operators, in the job and afterwards alike."""

import re

# Their outputs hold whatever the memory held.
UNINITIALIZED = re.compile(r"aten::(_?empty|new_empty|resize_|resize_as_|set_)")
# Their outputs are the job's own literals or arrays.
LITERAL = re.compile(r"aten::(lift_fresh|scalar_tensor|full|new_full)")
# A NaN that gets into one of these spreads, so it was no placeholder for a missing value.
SPREADING = re.compile(
    r"aten::_?(linear|matmul|b?mm|addb?mm|baddbmm|mv|einsum|conv|scaled_dot|embedding_bag|lstm|gru)"
)
# Their first argument is only written.
OVERWRITING = re.compile(
    r"aten::(_foreach_)?(copy|fill|zero|normal|uniform|random|bernoulli|exponential)_$"
)

# What torch records as it hands an operator to a dispatch mode or a tensor subclass.
DISPATCH_PLUMBING = ("PythonDispatchMode", "PythonSubclass")

# The FLOPs of these depend on inputs that are no tensors. Their labels' `details` have those, as
# {"values": ";;[2, 2];False"}.
WITH_TELLING_VALUES = re.compile(r"aten::(convolution|_scaled_dot_product_(?!.*_math))")
