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

# They make a tensor from nothing but sizes and numbers, on whichever device they are told to.
FACTORY = re.compile(r"aten::(arange|l(in|og)space|eye|zeros|ones|full|rand(n|int|perm)?)$")
FROM_PYTHON = "aten::lift_fresh"  # its input is a new tensor of a list's or an array's values
FILLS_A_PART = ("aten::copy_", "aten::index_put_", "aten::fill_")  # as `x[...] = y` does

# What torch records as it hands an operator to a dispatch mode or a tensor subclass.
MODE_PLUMBING, SUBCLASS_PLUMBING = DISPATCH_PLUMBING = ("PythonDispatchMode", "PythonSubclass")

# In the `details` of a call on meta or fake tensors, which does no work.
ON_META = '"device": "meta"'
# A live convolution's `details` have its images' layouts, as {"layouts": "channels_last;;"}.
CHANNELS_FIRST, CHANNELS_LAST = "channels_first", "channels_last"

# What these do depends on inputs that are no tensors. Their labels' `details` have those, as
# {"values": ";;[2, 2];False"}.
WITH_TELLING_VALUES = re.compile(
    r"aten::(convolution|_scaled_dot_product_(?!.*_math)|_(flash|efficient|cudnn)_attention_)"
    r"|(flash|torch)_attn::|aten::_softmax$"
)

# Matrix products, and where the two factors are among their inputs. If one is sparse, the label's
# `details` say how many elements it stores, as {"nonzeros": ";500;"}, or `?` where that is unknown.
FACTORS_AT = {
    f"aten::{name}": at
    for at, names in enumerate(
        [
            "mm bmm mv _int_mm _scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm "
            "_scaled_grouped_mm_v2 _sparse_mm_reduce_impl _sparse_sparse_matmul hspmm",
            "addmm addmm_ baddbmm baddbmm_ addbmm addbmm_ addmv addmv_ _addmm_activation "
            "_sparse_addmm sparse_sampled_addmm sspaddmm",
        ]
    )
    for name in names.split()
}
SPARSE_PRODUCTS = frozenset(name for name in FACTORS_AT if re.search("sparse|hspmm|sspadd", name))

# The rest are patterns for RE2. By their names, these operators are products, convolutions or
# attention too: torch's own for one backend, Inductor's templates, and those of other libraries.
OTHER_ARITHMETIC = (
    r"^aten::_?(cudnn|miopen|mkldnn|mps|nnpack)_\w*(convolution|rnn|linear)"
    r"|^aten::(_convolution|conv_tbc|_trilinear|_cslt_sparse_mm|_sparse_semi_structured_(add)?mm"
    r"|_sparse_semi_structured_linear|_sparse_mm_reduce_impl_backward|_dyn_quant_matmul_4bit"
    r"|_mixed_dtypes_linear|_foreach_mm|_flash_attention_\w+|_weight_int4pack_mm\w+)$"
    r"|^triton_tem_"
    r"|^(\w{1,3}|\w{5,}|[^a]\w{3}|a[^t]\w\w)::(\w*_)?"  # any namespace but `aten`
    r"(attn|attention|fmha|q?linear|q?conv[123]d|convolution|gemm|matmul|b?mm|fused_moe)(_\w*)?$"
)
# But these only prepare for it.
NO_ARITHMETIC = r"prepack|unpack|repack|reorder|flatten_weight|metadata|merge_attn"

# The kernels that do such work, and those that only have it in their names.
ARITHMETIC_KERNELS = (
    r"(?i)gemm|gemv|matmul|^bmm_|^nvjet|^cijk_|xmma|marlin|fused_moe|^triton_tem_"
    r"|convolve|conv[123]d|(\b|_)[dw]grad|fprop|scudnn|winograd"
    r"|fmha|flash_?(fwd|bwd)|attn|attention"
)
# Of kernels for float32, those that multiply on tensor cores.
TF32_KERNELS = r"(?i)tf32|xf32|tensorop|s1688|^nvjet"
# Libraries turn images into channels_last and back with these, around each convolution.
LAYOUT_KERNELS = r"(?i)nchwToNhwc|nhwcToNchw|batched_transpose|tensorTransformGeneric"
NO_ARITHMETIC_KERNELS = r"^triton_(poi|red|per|for)_|fbgemm|reshape_and_cache|merge_attn"
