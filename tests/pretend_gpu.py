"""A second device without a GPU: its tensors say `meta`, and compute on the CPU.

It keeps CUDA's rules. Tensors of two devices do not mix, none becomes a NumPy array, and every
operation for which a host would wait for its GPU is listed in `waits`.
"""

import threading
import traceback
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from cambium.engine import hardware

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs their values, the size of their result, or their verdict on an error.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
WAITING |= {"unique_dim", "repeat_interleave", "_linalg_check_errors", "_linalg_svd"}

waits = []


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            copied = torch.nn.Parameter(copied, self.requires_grad)
        return memo.setdefault(id(self), copied)

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert a device's tensor to numpy")


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    return function(value) if isinstance(value, Tensor) else value


def _dispatch(operator, args, kwargs):
    name, given = operator.overloadpacket.__name__, []

    def opened(tensor):
        given.append(tensor)
        return tensor.held if type(tensor) is OnDevice else tensor

    plain, options = _mapped(opened, args), {k: _mapped(opened, v) for k, v in kwargs.items()}
    there, target = any(type(tensor) is OnDevice for tensor in given), kwargs.get("device")
    if target == DEVICE:
        options["device"] = CPU
    elif not there:
        return operator(*args, **kwargs)
    _check(name, args, kwargs, given, there)
    result = operator(*plain, **options)
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, args[0])
    if name.endswith("_") and args and result is plain[0]:
        return args[0]
    return result if target == CPU else _mapped(OnDevice, result)


def _check(name, args, kwargs, given, there):
    strangers = [tensor for tensor in given if type(tensor) is not OnDevice and tensor.ndim]
    if name == "_to_copy":
        crosses = kwargs.get("device", DEVICE) != args[0].device
        waited = crosses and (there or not kwargs.get("non_blocking"))
    elif name == "copy_":
        waited = type(args[0]) is not OnDevice or (bool(strangers) and not any(args[2:]))
    elif name in INDEXING and type(args[0]) is OnDevice:
        indices = [index for index in args[1] if index is not None]
        waited = any(index.is_cpu or index.dtype == torch.bool for index in indices)
        if any(value.is_cpu and value.ndim for value in args[2:3]):
            raise RuntimeError("The values to put are on the CPU.")
    elif there and (strangers or (name.endswith("_") and getattr(args[0], "is_cpu", False))):
        raise RuntimeError(f"{name} got tensors of two devices.")
    else:
        waited = name in WAITING
    if waited:
        _wait(name)


def _wait(name):
    own = [frame for frame in traceback.extract_stack() if "cambium" in frame.filename]
    waits.append(f"{name} in {own[-1].name}: {own[-1].line}" if own else name)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """torch would drop the values of a literal for `meta` before any operator sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if function in (Tensor.__getitem__, Tensor.__setitem__) and type(args[0]) is OnDevice:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            listed = [_as_index(each) for each in index]
            values = [
                value if isinstance(value, Tensor) else args[0].new_full((), value)
                for value in args[2:]
            ]
            return function(args[0], tuple(listed), *values)
        return function(*args, **kwargs)


def _as_index(value):
    if isinstance(value, list | np.ndarray):
        return torch.as_tensor(value) if len(value) else torch.zeros(0, dtype=torch.int64)
    return value


@contextmanager
def pretending():
    """Within the block, `device="cuda"` is this device. Load backbones before it."""
    choose, run = hardware._device, threading.Thread.run

    def in_thread(thread):
        with _Operators(), _Literals():
            run(thread)

    with (
        mock.patch.object(hardware, "_device", lambda d: DEVICE if d == "cuda" else choose(d)),
        mock.patch.object(threading.Thread, "run", in_thread),
        warnings.catch_warnings(),
        _Operators(),
        _Literals(),
    ):
        warnings.filterwarnings("ignore", ".*meta parameter")
        yield
