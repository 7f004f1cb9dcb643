"""How each of torch's operators behaves on a device, where that is not as on the CPU.

Whether an operator checks its arguments' devices is read from the declarations that the installed
torch was generated from. The tables here cover the operators that do their own checking.
csrc/arguments.h has the waits and refusals that depend on an operator's arguments.
"""

import importlib.resources
import re
from collections.abc import Iterator

import torch

from rankwise._settings import UsageError

# Keyed by name, with or without the overload. csrc/mixing.h applies the rules. An operator that is
# declared to do its own checking, and is not listed, takes one CPU scalar as `a + b` does.
_MIXING = {
    "any": """
        copy_ fill_ bernoulli bernoulli_ is_set_to is_same_size _validate_compressed_sparse_indices
        _nested_from_padded
    """,
    "indices": "index index_fill_",
    "put": "_index_put_impl_",
    "mask": "masked_fill_",
    "storage": "set_",
    "last_scalar": "addcmul addcmul_ lerp lerp_",
    "many_scalars": "where _fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_",
    "none": "binary_cross_entropy mse_loss smooth_l1_loss addcdiv addcdiv_",
    "convolution": "_convolution convolution_backward",
}
# csrc/traits.h says what each means. A final dot stands for the overload that has no name.
_FLAGS = {
    # Not `convolution`, which torch.jit.trace looks through to record its call of `_convolution`.
    "composite": "copy_ _convolution convolution_backward",
    "shape_only": "resize_ resize_as_ set_ is_set_to _efficientzerotensor _nnz is_coalesced",
    "blocks_host": """
        _local_scalar_dense equal nonzero masked_select bincount _unique _unique2 unique_dim
        unique_consecutive unique_dim_consecutive _coalesce _to_sparse _to_sparse_csr
        _linalg_eigh _linalg_eigvals linalg_eig _linalg_svd
    """,
    "indexes": """
        index index_select gather take _index_put_impl_ index_copy_ index_add_ index_fill_
        index_reduce_ scatter_ scatter_add_ scatter_reduce_ put_
    """,
    "atomic": "index_add_ scatter_add_",
    "describes": "_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets",
    "softmax": "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data",
    "in_float": """
        mm. bmm. addmm. baddbmm. _fft_r2c. _fft_c2r. _fft_c2c. avg_pool3d. avg_pool3d_backward.
        _upsample_bilinear2d_aa. _upsample_bilinear2d_aa_backward.
        _upsample_bicubic2d_aa. _upsample_bicubic2d_aa_backward.
        multi_margin_loss. multi_margin_loss_backward.
        multilabel_margin_loss_forward. multilabel_margin_loss_backward.
    """,
    "reciprocal": "div.Tensor div_.Tensor div.out",
    "more_dtypes": "abs histc trace",
}
_CUDA_FLAGS = {
    "one_dtype": "native_layer_norm native_group_norm",
    "no_halves": "angle histc igamma igamma_ igammac igammac_",
}
# The values here and below are the kernels' names in torch's messages.
_CUDA_FLOATS_ONLY = {
    "mm": "addmm_cuda",
    "addmm": "addmm_cuda",
    "addmm_": "addmm_cuda",
    "addbmm": "addmm_cuda",
    "addbmm_": "addmm_cuda",
    "bmm": "baddbmm_cuda",
    "baddbmm": "baddbmm_cuda",
    "baddbmm_": "baddbmm_cuda",
    "addmv": "addmv_impl_cuda",
    "addmv_": "addmv_impl_cuda",
    "dot": "dot",
    "vdot": "dot",
    "_convolution": "slow_conv2d_cuda",
    "avg_pool2d": "avg_pool2d_out_cuda_frame",
    "avg_pool3d": "avg_pool3d_out_cuda",
    "max_pool2d_with_indices": "max_pool2d_with_indices_out_cuda_frame",
    "max_pool3d_with_indices": "max_pool3d_with_indices_out_frame",
    "upsample_bilinear2d": "upsample_bilinear2d_out_frame",
    "upsample_bicubic2d": "upsample_bicubic2d_out_frame",
    "_upsample_bilinear2d_aa": "upsample_bilinear2d_out_frame",
}
# Those that add in any order whatever their arguments, and so refuse deterministic mode.
_NONDETERMINISTIC = {
    **{
        f"{name}_backward": f"{name.lstrip('_')}_backward"
        for name in (
            *("avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d"),
            *("fractional_max_pool2d", "fractional_max_pool3d", "_ctc_loss"),
            *("grid_sampler_2d", "grid_sampler_3d"),
        )
    },
    **{
        f"{name}_backward": f"{name.lstrip('_')}_backward_out"
        for name in (
            *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d"),
            *("upsample_trilinear3d", "reflection_pad1d", "reflection_pad3d"),
            *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
        )
    },
    "index_reduce": "index_reduce",
    "index_reduce_": "index_reduce",
}


def _declarations() -> Iterator[tuple[str, str]]:
    """Each operator's name, and its entry. A YAML parser would take a second over this file."""
    try:
        path = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
        text = path.read_text(encoding="utf-8")
    except (ImportError, OSError) as error:
        raise UsageError(
            f"simulated devices need torch's list of operators, but {error}. "
            "Install a torch that comes with its torchgen package, as pip's and conda's do."
        ) from None
    for entry in re.sub(r"#.*", "", text).split("\n- func: ")[1:]:
        yield entry.partition("(")[0], entry


def _kernel_name(name: str, entry: str, key: str) -> str:
    """What torch's code generator calls the function that checks the devices."""
    base, _, overload = name.partition(".")
    if "!)" in entry.partition(" -> ")[0].partition("*, ")[2]:
        base += "_out"
    if "structured_delegate:" in entry or "structured: True" in entry:
        return f"wrapper_{key}_{base}_{overload}" if overload else f"wrapper_{key}_{base}"
    return f"wrapper_{key}_{overload}_{base}"


def _has_only_cuda_and_composite_kernels(entry: str) -> bool:
    return "CompositeExplicit" in entry and set(re.findall(r"\b(CPU|CUDA)[,:]", entry)) == {"CUDA"}


def traits(device_type: str) -> str:
    """The table that csrc/traits.h reads."""
    rules = {name: rule for rule, names in _MIXING.items() for name in names.split()}
    flags = _FLAGS | _CUDA_FLAGS if device_type == "cuda" else _FLAGS
    if device_type == "cuda" and torch.__version__ >= "2.12":
        flags = flags | {"narrow_state": "_fused_adam_ _fused_adamw_"}
    flagged = {flag: set(names.split()) for flag, names in flags.items()}
    lines = []
    for name, entry in _declarations():
        base, _, overload = name.partition(".")
        rule = rules.get(base, "scalars") if "device_check: NoCheck" in entry else "same"
        if base in flagged["composite"]:
            rule = rules[base]
        words = [name, rule, _kernel_name(name, entry, device_type.upper())]
        words += [flag for flag, names in flagged.items() if names & {base, f"{base}.{overload}"}]
        if base in _NONDETERMINISTIC:
            words += ["nondeterministic", f"{_NONDETERMINISTIC[base]}_{device_type}"]
        if device_type == "cuda":
            # XPU runs an operator that it lacks on the CPU.
            if "CPU" in entry and not re.search("CUDA|Composite|structured_delegate|ufunc", entry):
                words.append("host_only")
            if rule == "same" and _has_only_cuda_and_composite_kernels(entry):
                words.append("checks_devices")
            if base in _CUDA_FLOATS_ONLY:
                words += ["refuses_integers", _CUDA_FLOATS_ONLY[base]]
        lines.append(" ".join(words))
    return "\n".join(lines)
