"""Attention: the choice among kernels, and the two fused ones, computed the plain way.

Which operator runs matters beyond its numbers. DTensor and context parallelism know the fused ones,
and those have no second derivative.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rankwise._simulator.core.gaps import not_simulated

__tracebackhide__ = True

_aten: Any = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    for what, label in (("dtype", "dtype"), ("device", "device type")):
        q, k, v = (getattr(tensor, what) for tensor in (query, key, value))
        if not q == k == v:
            raise RuntimeError(
                f"Expected query, key, and value to have the same {label}, but got "
                f"query.{what}: {q} key.{what}: {k} and value.{what}: {v} instead."
            )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"attn_mask.dtype: {mask.dtype} and  query.dtype: {query.dtype} instead."
        )


def _choose(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, gqa: bool) -> str:
    """The first kernel that is switched on and takes these inputs, as on an A100."""
    if not q.is_cuda or q.numel() == 0 or k.numel() == 0:
        return "math"
    switches = torch.backends.cuda
    fusable = (
        all(each.dim() == 4 and each.stride(-1) == 1 for each in (q, k, v))
        and q.size(0) == k.size(0) == v.size(0)
        and k.size(1) == v.size(1)
        and (q.size(1) == k.size(1) or (gqa and q.size(1) % k.size(1) == 0))
        and not (causal and mask is not None)
    )
    if fusable:
        narrow = q.dtype in _HALVES and q.size(3) == k.size(3) == v.size(3) <= 256
        aligned = all(each.size(3) * each.element_size() % 16 == 0 for each in (q, k, v))
        square = not causal or q.size(2) == k.size(2)
        if switches.flash_sdp_enabled() and narrow and mask is None and square:
            return "flash"
        plain = q.dtype != torch.float64 and q.size(1) == k.size(1)
        if switches.mem_efficient_sdp_enabled() and plain and aligned:
            return "efficient"
        if switches.cudnn_sdp_enabled() and q.dtype in _HALVES:
            return "math"
    if not switches.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return "math"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    _check(query, key, value, mask)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    kernel = _choose(query, key, value, mask, causal, enable_gqa)
    if kernel == "efficient" and mask is not None and mask.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    if kernel == "math" or dropout_p:
        return _aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if kernel == "flash":
        flash = _aten._scaled_dot_product_flash_attention
        return flash(query, key, value, 0.0, causal, scale=scale)[0]
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.size(2))
    given = (query, key, value) if mask is None else (query, key, value, mask)
    learning = torch.is_grad_enabled() and any(each.requires_grad for each in given)
    efficient = _aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, learning, 0.0, causal, scale=scale)[0]


class Scores:
    """Queries against keys, in float32, with a key and a value for every head."""

    def __init__(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        bias: Tensor | None,
        dropout_p: float,
        diagonal: int | None,
        scale: float | None,
    ) -> None:
        if dropout_p:
            not_simulated("dropout in a fused attention kernel that is called by name")
        query, key, value = inputs
        self.sharing = query.size(1) // key.size(1)
        self.query = query.float()
        self.key, self.value = (
            each.float()[:, :, None].expand(-1, -1, self.sharing, -1, -1).flatten(1, 2)
            for each in (key, value)
        )
        self.scale = query.size(-1) ** -0.5 if scale is None else scale
        self.scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            self.scores += bias
        if diagonal is not None:
            future = self.scores.new_ones(self.scores.shape[-2:], dtype=torch.bool)
            self.scores.masked_fill_(future.triu(diagonal + 1), -math.inf)

    def _weights(self, logsumexp: Tensor) -> Tensor:
        """A query that may see no key gets zeros."""
        weights = (self.scores - logsumexp[..., None]).exp()
        return weights.masked_fill(self.scores == -math.inf, 0)

    def forward(self) -> tuple[Tensor, Tensor]:
        logsumexp = self.scores.logsumexp(-1)
        return self._weights(logsumexp) @ self.value, logsumexp

    def backward(self, grad: Tensor, output: Tensor, logsumexp: Tensor) -> tuple[Tensor, ...]:
        """For the query, key, value and bias. Ring attention passes the whole ring's output."""
        grad, weights = grad.float(), self._weights(logsumexp[..., : self.query.size(2)])
        to_scores = weights * (grad @ self.value.mT - (grad * output).sum(-1, keepdim=True))
        to_key, to_value = (
            each.unflatten(1, (-1, self.sharing)).sum(2)
            for each in (to_scores.mT @ self.query * self.scale, weights.mT @ grad)
        )
        return to_scores @ self.key * self.scale, to_key, to_value, to_scores


def _flash_diagonal(query: Tensor, key: Tensor, causal: bool) -> int | None:
    """Flash attention lines the last query up with the last key."""
    return key.size(2) - query.size(2) if causal else None


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    causal: bool = False,
    _debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if query.dtype not in _HALVES:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    diagonal = _flash_diagonal(query, key, causal)
    output, logsumexp = Scores((query, key, value), None, dropout_p, diagonal, scale).forward()
    state, unused = (query.new_empty(shape, dtype=torch.uint64) for shape in ([2], []))
    lengths = (None, None, query.size(2), key.size(2))
    output = torch.empty_like(query).copy_(output)
    return output, logsumexp, *lengths, state, unused, query.new_empty(0)


def _flash_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    grad, query, key, value, output, logsumexp, *_, dropout_p, causal, _, _ = arguments
    inputs = (query, key, value)
    scores = Scores(inputs, None, dropout_p, _flash_diagonal(query, key, causal), scale)
    grads = scores.backward(grad, output, logsumexp)
    return tuple(torch.empty_like(a).copy_(b) for a, b in zip(inputs, grads, strict=False))


def _heads_inside(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The efficient kernel's results lie in memory as batch, position, head."""
    return tensor.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    dropout_p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    scores = Scores((query, key, value), bias, dropout_p, 0 if causal else None, scale)
    output, logsumexp = scores.forward()
    logsumexp = pad(logsumexp, (0, -query.size(2) % 32)) if for_backward else logsumexp[..., :0]
    seed, offset = (torch.zeros((), dtype=torch.long, device="cpu") for _ in range(2))
    return _heads_inside(output, query.dtype), logsumexp, seed, offset


def _efficient_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    grad, query, key, value, bias, output, logsumexp, _, _, dropout_p, wanted, *causal = arguments
    scores = Scores((query, key, value), bias, dropout_p, 0 if any(causal) else None, scale)
    *grads, to_bias = scores.backward(grad, output, logsumexp)
    return (
        *(_heads_inside(each, query.dtype) for each in grads),
        to_bias.to(bias.dtype) if bias is not None and wanted[3] else None,
    )


KERNELS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
