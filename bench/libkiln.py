"""Just enough of kiln/kiln.h, through ctypes, to run ops on PyTorch's tensors and stream."""

import ctypes
from pathlib import Path

import torch

DTYPES = {torch.bool: 1, torch.uint8: 2, torch.int32: 7, torch.float16: 10, torch.bfloat16: 11, torch.float32: 12}
Extents = ctypes.c_int64 * 8


class Arg(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int32),
        ("shape", Extents),
        ("strides", Extents),
    )


def pack(tensors: dict[str, torch.Tensor]) -> tuple[ctypes.Array[Arg], ctypes.c_size_t]:
    args = [
        Arg(name.encode(), t.data_ptr(), DTYPES[t.dtype], t.dim(), Extents(*t.shape), Extents(*t.stride()))
        for name, t in tensors.items()
    ]
    return (Arg * len(args))(*args), ctypes.c_size_t(len(args))


def stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


class Kiln:
    def __init__(self, library: Path) -> None:
        self.c = ctypes.CDLL(str(library))
        self.c.kiln_last_error.restype = self.c.kiln_plan_config.restype = ctypes.c_char_p
        self.context = ctypes.c_void_p()
        self.check(self.c.kiln_context_create(None, ctypes.byref(self.context)))

    def check(self, status: int) -> None:
        if status:
            raise RuntimeError(self.c.kiln_last_error().decode())

    def new_output(self, problem: str, name: str, **inputs: torch.Tensor) -> torch.Tensor:
        args, count = pack({**inputs, name: torch.empty(0)})
        self.check(self.c.kiln_infer(self.context, problem.encode(), args, count))
        found = args[len(inputs)]
        dtype = next(dtype for dtype, number in DTYPES.items() if number == found.dtype)
        return torch.empty(found.shape[: found.rank], dtype=dtype, device="cuda")

    def run(self, problem: str, **tensors: torch.Tensor) -> None:
        self.check(self.c.kiln_run(self.context, problem.encode(), *pack(tensors), stream()))


class Plan:
    """A plan with its arguments and workspace. Calling it launches, with any other tensors in place of its own."""

    def __init__(self, kiln: Kiln, problem: str, **tensors: torch.Tensor) -> None:
        self.kiln, self.args, self.tensors = kiln, pack(tensors), tensors
        self.handle, self.bytes = ctypes.c_void_p(), ctypes.c_size_t()
        made = ctypes.byref(self.handle)
        kiln.check(kiln.c.kiln_plan_create(kiln.context, problem.encode(), *self.args, stream(), made))
        kiln.check(kiln.c.kiln_plan_workspace(self.handle, *self.args, ctypes.byref(self.bytes)))
        self.workspace = torch.empty(self.bytes.value, dtype=torch.uint8, device="cuda")
        self.config: str = kiln.c.kiln_plan_config(self.handle).decode()

    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def __call__(self, **others: torch.Tensor) -> None:
        args = pack(self.tensors | others) if others else self.args
        workspace = ctypes.c_void_p(self.workspace.data_ptr())
        self.kiln.check(self.kiln.c.kiln_launch(self.handle, *args, workspace, self.bytes, stream()))
