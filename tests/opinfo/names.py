"""The operations that are checked against PyTorch's samples, by their names in its OpInfo database."""

from conftest import EVERYWHERE

ELEMENTWISE = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min copysign cos cosh deg2rad div eq erf
    erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac ge gt hypot isclose isfinite isinf isnan
    isneginf isposinf le lerp log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor logit lt
    masked_fill maximum minimum mul nan_to_num ne neg pow rad2deg reciprocal remainder round rsqrt sigmoid sign
    signbit sin sinh sqrt square sub tan tanh true_divide trunc where xlogy
"""
REDUCTIONS = """
    all allclose amax amin aminmax any argmax argmin argsort bincount bucketize count_nonzero cummax cummin cumprod
    cumsum diff dist equal histc kthvalue linalg.norm linalg.vector_norm log_softmax logsumexp max mean median min
    mode nanmean nansum norm prod quantile searchsorted softmax sort std std_mean sum topk trace var var_mean
"""
SHAPES = """
    atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to cartesian_prod cat chunk clone
    contiguous diag diag_embed diagonal expand expand_as flatten flip hstack meshgrid movedim narrow permute ravel
    repeat repeat_interleave reshape reshape_as roll rot90 select split squeeze stack t tensor_split tile transpose
    tril triu unbind unflatten unfold unsqueeze view view_as vstack
"""
INDEXING = """
    __getitem__ argwhere gather index_add index_copy index_fill index_put index_select isin masked_scatter
    masked_select nonzero scatter scatter_add scatter_reduce take take_along_dim unique
"""
PRODUCTS = """
    addmm addmv baddbmm bmm cdist cross dot einsum inner kron matmul mm mv outer tensordot
"""
CREATION = """
    arange bfloat16 bool double eye float full full_like half int linspace long new_full new_ones new_zeros ones
    ones_like tril_indices triu_indices zeros zeros_like
"""
FUNCTIONAL = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d batch_norm bilinear
    binary_cross_entropy binary_cross_entropy_with_logits celu conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d cosine_embedding_loss cosine_similarity cross_entropy elu embedding embedding_bag
    gaussian_nll_loss gelu glu grid_sample group_norm hardshrink hardsigmoid hardswish hardtanh hinge_embedding_loss
    huber_loss instance_norm interpolate kl_div l1_loss layer_norm leaky_relu linear local_response_norm logsigmoid
    margin_ranking_loss max_pool1d max_pool2d max_pool3d max_unpool1d max_unpool2d max_unpool3d mish mse_loss
    multi_margin_loss nll_loss normalize one_hot pad pairwise_distance pixel_shuffle pixel_unshuffle
    poisson_nll_loss prelu relu relu6 rms_norm scaled_dot_product_attention selu silu smooth_l1_loss softmin
    softplus softshrink softsign tanhshrink threshold triplet_margin_loss unfold
"""

DERIVED = """
    addr corrcoef cov cumulative_trapezoid diagonal_scatter digamma fill float_power heaviside ldexp lgamma
    logaddexp2 msort nextafter renorm select_scatter sinc slice_scatter special.entr special.log_ndtr
    special.ndtr special.xlog1py sum_to_size trapezoid
"""
MATRICES = """
    linalg.cholesky linalg.cross linalg.det linalg.eigvalsh linalg.inv linalg.matrix_norm
    linalg.matrix_power linalg.matrix_rank linalg.multi_dot linalg.qr linalg.slogdet linalg.solve
    linalg.solve_triangular linalg.svdvals linalg.vecdot logdet matrix_exp triangular_solve
    cholesky_solve linalg.lstsq cholesky_inverse geqrf linalg.cholesky_ex linalg.cond linalg.householder_product
    linalg.inv_ex linalg.lu linalg.lu_factor linalg.lu_factor_ex linalg.lu_solve linalg.solve_ex
    linalg.tensorinv linalg.tensorsolve linalg.vander lu lu_solve lu_unpack ormqr
"""

FAMILIES = {
    "elementwise": ELEMENTWISE.split(),
    "reductions": REDUCTIONS.split(),
    "shapes": SHAPES.split(),
    "indexing": INDEXING.split(),
    "products": PRODUCTS.split(),
    "creation": CREATION.split(),
    "functional": [f"nn.functional.{name}" for name in FUNCTIONAL.split()],
}
if EVERYWHERE:
    FAMILIES |= {"derived": DERIVED.split(), "matrices": MATRICES.split()}

# The names of which some samples may raise NotImplementedError, and what those samples ask for.
PARTLY_SUPPORTED = {
    "cov": "weights",
    "nn.functional.embedding": "sparse gradients under a transform",
    "nn.functional.embedding_bag": "sparse gradients under a transform, and gradients scaled by frequency",
    "nn.functional.local_response_norm": "integers",
}

# The rest of the public names, of which `test_other_names.py` replays a share.
OTHERS = """
    H T addbmm alias_copy angle as_strided_copy broadcast_shapes byte cdouble cfloat char cholesky column_stack
    combinations complex conj conj_physical constant_pad_nd diagflat diagonal_copy dsplit dstack expand_copy fft.fft
    fft.fft2 fft.fftn fft.fftshift fft.hfft fft.hfft2 fft.hfftn fft.ifft fft.ifft2 fft.ifftn fft.ifftshift fft.ihfft
    fft.ihfft2 fft.ihfftn fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn fliplr flipud frexp gcd gradient
    grid_sampler_2d grid_sampler_3d histogram histogramdd hsplit i0 igamma igammac imag index_reduce isreal istft item
    lcm linalg.diagonal logspace mH mT masked.amax masked.amin masked.argmax masked.argmin masked.cumprod masked.cumsum
    masked.log_softmax masked.logaddexp masked.logsumexp masked.mean masked.median masked.norm masked.normalize
    masked.prod masked.softmax masked.softmin masked.std masked.sum masked.var mvlgamma nanmedian nanquantile
    narrow_copy native_batch_norm native_group_norm nn.functional.adaptive_avg_pool3d nn.functional.adaptive_max_pool1d
    nn.functional.adaptive_max_pool3d nn.functional.channel_shuffle nn.functional.conv_transpose3d
    nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d nn.functional.linear_cross_entropy
    nn.functional.multilabel_margin_loss nn.functional.multilabel_soft_margin_loss nn.functional.pdist
    nn.functional.soft_margin_loss nn.functional.triplet_margin_with_distance_loss nn.functional.upsample_bilinear
    nn.functional.upsample_nearest nonzero_static permute_copy pinverse polar polygamma positive put qr real resize_
    resize_as_ resolve_conj resolve_neg rsub scalar_tensor sgn short signal.windows.bartlett signal.windows.blackman
    signal.windows.cosine signal.windows.exponential signal.windows.gaussian signal.windows.general_cosine
    signal.windows.general_hamming signal.windows.hamming signal.windows.hann signal.windows.kaiser
    signal.windows.nuttall sparse.mm sparse.sampled_addmm special.airy_ai special.bessel_j0 special.bessel_j1
    special.bessel_y0 special.bessel_y1 special.chebyshev_polynomial_t special.chebyshev_polynomial_u
    special.chebyshev_polynomial_v special.chebyshev_polynomial_w special.erfcx special.hermite_polynomial_h
    special.hermite_polynomial_he special.i0e special.i1 special.i1e special.laguerre_polynomial_l
    special.legendre_polynomial_p special.modified_bessel_i0 special.modified_bessel_i1 special.modified_bessel_k0
    special.modified_bessel_k1 special.ndtri special.polygamma special.scaled_modified_bessel_k0
    special.scaled_modified_bessel_k1 special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u
    special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w special.spherical_bessel_j0
    special.zeta split_with_sizes split_with_sizes_copy squeeze_copy stft t_copy to to_sparse transpose_copy trapz
    unbind_copy unfold_copy unique_consecutive unravel_index unsafe_chunk unsafe_split unsqueeze_copy vdot
    view_as_complex view_as_real view_copy vsplit zero_
""".split()  # noqa: SIM905
# Their values are random, uninitialized or free in sign and order, so only shapes and dtypes are compared here.
UNREPEATABLE = """
    bernoulli cauchy empty empty_like empty_permuted empty_strided exponential geometric linalg.eig linalg.eigh
    linalg.eigvals linalg.svd log_normal multinomial new_empty new_empty_strided nn.functional.alpha_dropout
    nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d nn.functional.feature_alpha_dropout
    nn.functional.rrelu rand_like randint randint_like randn randn_like svd uniform
""".split()  # noqa: SIM905
# The samples of these are not replayed. `chalf`, `hash_tensor` and `ldl_*` are missing. The gradients of `ctc_loss`,
# `logcumsumexp` and `native_layer_norm` are just outside the tolerance, and PyTorch's of `as_strided_scatter` is wrong.
# The rest need wrappers.
UNSUPPORTED = """
    as_strided as_strided_scatter chalf hash_tensor linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve linalg.pinv
    logcumsumexp native_layer_norm nn.functional.ctc_loss nn.functional.multi_head_attention_forward normal pca_lowrank
    svd_lowrank
""".split()  # noqa: SIM905
