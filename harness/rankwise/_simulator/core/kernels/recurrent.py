"""Recurrent layers, and the fused cells through which LSTM and GRU run on a device.

A cell's workspace serves its backward pass.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)


def _lstm_backward(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    i, f, g, o = workspace.chunk(4, 1)
    if grad_hidden is None:
        grad_hidden = torch.zeros_like(cell)
    squashed = new_cell.tanh()
    total = _biased(grad_hidden * o * (1 - squashed**2), grad_cell)
    gates = torch.cat(
        [
            total * g * i * (1 - i),
            total * cell * f * (1 - f),
            total * i * (1 - g**2),
            grad_hidden * squashed * o * (1 - o),
        ],
        1,
    )
    return gates, total * f, gates.sum(0) if has_bias else None


def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_r, input_z, input_n = _biased(from_input, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(from_hidden, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hidden_n], 1)


def _gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    r, z, n, hidden, hidden_n = workspace.chunk(5, 1)
    grad_n = grad * (1 - z) * (1 - n**2)
    grad_z = grad * (hidden - n) * z * (1 - z)
    grad_r = grad_n * hidden_n * r * (1 - r)
    to_input = torch.cat([grad_r, grad_z, grad_n], 1)
    to_hidden = torch.cat([grad_r, grad_z, grad_n * r], 1)
    biases = (to_input.sum(0), to_hidden.sum(0)) if has_bias else (None, None)
    return to_input, to_hidden, grad * z, *biases


def lstm_without_onednn(
    sequence: Tensor, state: list[Tensor], weights: list[Tensor], *rest: Any
) -> Any:
    """On xpu, torch hands the whole layer to oneDNN whenever gradients are off."""
    if not torch.is_grad_enabled():
        sequence = sequence.detach()
        state, weights = ([each.detach() for each in tensors] for tensors in (state, weights))
    with torch.enable_grad():
        return torch.ops.aten.lstm.input.decompose(sequence, state, weights, *rest)


def _refuse_backward(_: object) -> NoReturn:
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def layer_as_with_cudnn(operator: Any, sequence: Tensor, *rest: Any) -> Any:
    """Runs a layer with torch's own code. In eval mode, cuDNN keeps nothing for a backward pass."""
    results = operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, sequence, *rest)
    names = [argument.name for argument in operator._schema.arguments[1:]]
    # Whether cuDNN takes bfloat16 depends on its version. A traced backward pass may never run.
    takes = type(sequence) is Tensor and sequence.dtype != torch.bfloat16 and sequence.numel() > 0
    if takes and torch.backends.cudnn.enabled and not rest[names.index("train")]:
        for result in results:
            if result.grad_fn:
                result.grad_fn.register_prehook(_refuse_backward)
    return results


LAYERS = [
    getattr(getattr(torch.ops.aten, layer), overload)
    for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")
]
KERNELS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": _lstm,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
    "_thnn_fused_gru_cell": _gru,
    "_thnn_fused_gru_cell_backward": _gru_backward,
}
