"""All that Kiln takes from PyTorch under a private name. The extension looks its own up here too."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import _C
from torch import Tensor as Tensor
from torch._guards import active_fake_mode
from torch._library.custom_ops import CustomOpDef
from torch._library.effects import EffectType
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import Parameter as Parameter
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._device import DeviceContext

from kiln._frameworks import require_exchange_api

require_exchange_api()

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound=Tensor)

# ---- Settings ----

is_grad_enabled = torch.is_grad_enabled
is_autocast_on = _C._is_any_autocast_enabled
is_deterministic = _C._get_deterministic_algorithms
matmul_precision = partial(_C._get_fp32_precision_getter, "cuda", "matmul")

# ---- Modes and tracers ----

without_dispatch_modes = _C._DisableTorchDispatch
function_modes, dispatch_modes = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
mode_at = _C._get_function_stack_at
in_functorch, in_jit_trace = _C._are_functorch_transforms_active, _C._is_tracing


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer needs to see each op."""
    return bool(function_modes() or dispatch_modes() or in_functorch() or in_jit_trace() or in_forward_mode())


class OwnMode(TorchFunctionMode):
    """Watches a model, and need not see what Kiln's own functions do."""


LIFTED = DeviceContext, OwnMode


def past_default_device(function: Callable[P, R]) -> Callable[P, R]:
    """Lifts `torch.set_default_device`, and any `OwnMode`, for a function that makes no tensor without a device.

    That is a mode, written in Python, which would otherwise see every look at a tensor's shape.
    """

    @wraps(function)
    def lifted(*args: P.args, **keywords: P.kwargs) -> R:
        if is_dynamo_compiling() or not (modes := function_modes()) or not isinstance(mode_at(modes - 1), LIFTED):
            return function(*args, **keywords)
        mode = _C._pop_torch_function_stack()
        try:
            return lifted(*args, **keywords)
        finally:
            _C._push_on_torch_function_stack(mode)

    return lifted


def tracer() -> object | None:
    """The dispatch mode that is tracing this call, as under `torch.export` or `make_fx`. Not for use under Dynamo."""
    return (active_fake_mode() or get_proxy_mode()) if dispatch_modes() else None


def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def bare(indices: Tensor) -> Tensor:
    """Without the wrappers of `torch.func`, which cannot be copied or saved. Integers have no derivative to lose."""
    while not is_dynamo_compiling() and _C._functorch.is_gradtrackingtensor(indices):
        indices = _C._functorch.get_unwrapped(indices)
    return indices


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


profiled = _C._profiler._RecordFunctionFast

# ---- Symbolic sizes ----

assume: Callable[[bool], None] = torch._check


def example_of(size: int | torch.SymInt, unknown: int) -> int:
    """A value that a size may have, where each symbol that depends on data is `unknown`."""
    if isinstance(size, int):
        return size
    expression, known = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expression.xreplace({symbol: known.get(symbol, unknown) for symbol in expression.free_symbols}))


# ---- Autograd ----

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
raise_versions = _C._increment_version


def write_count(tensor: Tensor) -> int:
    return tensor._version


def version(tensor: Tensor) -> tuple[int, int]:
    """Changes when PyTorch writes to the tensor, or gives it other memory."""
    return tensor._version, tensor.data_ptr()


def has_tangent(tensor: Tensor) -> bool:
    return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less what that does in Python for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


# ---- Modules ----


def member(module: torch.nn.Module, name: str) -> Any:  # noqa: ANN401
    """`getattr` of a parameter or a buffer, without the failed lookup that takes most of its time."""
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else getattr(module, name)


def own_parameter(module: torch.nn.Module, name: str) -> Tensor | None:
    """None for a parametrized one too, which `getattr` would compute."""
    return module._parameters.get(name)


# ---- Subclasses ----

map_only = _pytree.tree_map_only


def hollow(kind: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    """A tensor with no memory. C++ code that asks for its address gets an error."""
    tensor = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


# ---- Registering ----


def keep_in_order(op: CustomOpDef) -> None:
    """A compiler must keep the op, though it has no output."""
    op.register_effect(EffectType.ORDERED)


def register_wrapper(kind: type, field: str, rest: Callable[[Any], tuple[Any, ...]]) -> None:
    """Makes a pytree of a class whose first field is a tensor."""
    _pytree.register_pytree_node(
        kind,
        lambda x: ([getattr(x, field)], rest(x)),
        lambda leaves, others: kind(*leaves, *others),
        flatten_with_keys_fn=lambda x: ([(_pytree.GetAttrKey(field), getattr(x, field))], rest(x)),
    )
