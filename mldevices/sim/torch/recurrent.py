"""The fused cells that torch calls on an accelerator, and that the CPU has no kernels for."""

from typing import Any

import torch


def _biased(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


def _lstm(
    gates: Any, hidden_gates: Any, cell: Any, bias: Any = None, hidden_bias: Any = None
) -> Any:
    both = _biased(gates, bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, new, show = both.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, both


def _gru(
    gates: Any, hidden_gates: Any, state: Any, bias: Any = None, hidden_bias: Any = None
) -> Any:
    own, hidden = _biased(gates, bias).chunk(3, 1), _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = torch.tanh(own[2] + torch.sigmoid(own[0] + hidden[0]) * hidden[2])
    return (state - new) * torch.sigmoid(own[1] + hidden[1]) + new, new


def register(operators: Any) -> None:
    """Above autograd, which then differentiates their parts. The last results are workspaces."""
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        operators.impl("_thnn_fused_lstm_cell", _lstm, key)
        operators.impl("_thnn_fused_gru_cell", _gru, key)
