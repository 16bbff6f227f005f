"""Layers that hold a low-bit matrix. A layer becomes one in place, so its hooks and every reference to it stay."""

import functools
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from ..ops.low_bit import low_bit_linear
from .form import LowBitMatrix
from .read_only import ReadOnlyWeight, refuse_change

# On a module whose matrix stays in floating point: why. The patch report gives it.
UNQUANTIZED = "_xpu_ops_unquantised"
# On such a module: the handle of the hook with which it loads low-bit entries.
LOADS_LOW_BITS = "_xpu_ops_loads_low_bits"


class LowBitLayer(nn.Module):
    matrix: LowBitMatrix
    stock_class: type[nn.Module]

    @property
    def weight(self) -> Tensor:
        # The compiler drops the call where only the dtype or the shape is read.
        return self.matrix.dequantize() if torch.compiler.is_compiling() else ReadOnlyWeight.of(self.matrix)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, ReadOnlyWeight) and value.matrix and value.shape == self.matrix.shape:
            self.matrix = value.matrix  # transformers' `tie_weights`
        else:
            refuse_change()


class LowBitLinear(LowBitLayer, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        matrix, kind = self.matrix, input.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            input = input.to(torch.get_autocast_dtype(kind))
        return low_bit_linear(input, *matrix.planes, matrix.order, self.bias, matrix.bits, matrix.table)


class LowBitEmbedding(LowBitLayer, nn.Embedding):  # type: ignore[override]
    """It goes in just above `nn.Embedding`, so that what a subclass does around the lookup remains its own code."""

    def forward(self, input: Tensor) -> Tensor:
        return self.matrix.rows(input)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _new_embedding, (self.stock_class,), *super().__reduce_ex__(protocol)[2:]


@functools.cache
def _embedding_class(stock: type) -> type[nn.Module]:
    return LowBitEmbedding if stock is nn.Embedding else type(f"LowBit{stock.__name__}", (stock, LowBitEmbedding), {})


def _new_embedding(stock: type) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_embedding_class(stock))


def is_transposed(cls: type) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")


def make_low_bit(layer: nn.Module, matrix: LowBitMatrix) -> None:
    stock: type = type(layer)
    del layer.weight
    forget_quantization(layer)
    vars(layer)["stock_class"] = stock
    if is_transposed(stock):
        vars(layer).update(out_features=matrix.shape[0], in_features=matrix.shape[1])
    layer.matrix = matrix.train(layer.training)
    layer.__class__ = _embedding_class(stock) if isinstance(layer, nn.Embedding) else LowBitLinear


def make_ordinary(layers: list[LowBitLayer], requires_grad: bool) -> None:
    """For layers that share one matrix."""
    values = layers[0].matrix.dequantize()
    weight = nn.Parameter(values.T.contiguous() if is_transposed(layers[0].stock_class) else values, requires_grad)
    for layer in layers:
        del layer.matrix
        layer.__class__ = vars(layer).pop("stock_class")
        for name, parameter in [("weight", weight), *layer.named_parameters(recurse=False)]:  # in the stock order
            if hasattr(layer, name):
                delattr(layer, name)
            layer.register_parameter(name, parameter)


def accept_low_bit_state(layer: nn.Module) -> None:
    """Lets an ordinary linear layer load a state dict that has its matrix in low bits."""
    if LOADS_LOW_BITS not in vars(layer):
        vars(layer)[LOADS_LOW_BITS] = layer.register_load_state_dict_pre_hook(dequantize_entries)


def dequantize_entries(layer: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Puts `weight` in the place of the layer's planes. Pickles name this function."""
    if f"{prefix}matrix.codes" in state:
        names = [name for name in state if name.startswith(f"{prefix}matrix.")]
        planes = {name.rpartition(".")[2]: state.pop(name) for name in names}
        planes.pop("marker", None)
        matrix = LowBitMatrix(planes["codes"].shape[1] * 8 // layer.weight.shape[1], **planes)
        device = matrix.codes.device if layer.weight.is_meta else layer.weight.device
        state[f"{prefix}weight"] = matrix.to(device).dequantize(layer.weight.dtype)


def forget_quantization(module: nn.Module) -> None:
    """Removes what `quantize` noted on a module that it left in floating point."""
    vars(module).pop(UNQUANTIZED, None)
    if hook := vars(module).pop(LOADS_LOW_BITS, None):
        hook.remove()
