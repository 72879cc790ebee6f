"""A GPU that computes nothing. Its tensors are PyTorch's fake ones, which have a device, a type and a shape.

So CUDA's autocast rules apply, mixing devices is an error, and whatever would make the host wait is recorded.
Tensors on the CPU stay real, and numbers that come back from the GPU are all 1. Name it `cuda:0`, not `cuda`.
"""

import ctypes
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bertsmith.kernels.gpu_attention import usable_kernels

aten = torch.ops.aten
_CUDA, _META = 1, 14  # in c10::DeviceType
T4 = SimpleNamespace(name="Tesla T4", major=7, minor=5, total_memory=15 * 2**30)
H100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, total_memory=80 * 2**30)


class _CpuGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        pass


def _give_gradients(loss):
    """Autograd's engine needs a real GPU. So there is no backward pass, and each weight just gets a gradient."""
    if not isinstance(loss, FakeTensor):  # the linear probe is fitted on the CPU
        torch.autograd.backward(loss)
        return
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                node.variable.grad = torch.empty_like(node.variable)


def _swap_tensors(one, other):
    """`Module.to` swaps fake weights, and PyTorch's own way refuses those that its caches have seen."""
    torch._C._swap_tensor_impl(one, other)


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.operators = []  # those that ran on the GPU
        self.waits = []  # the operators that would wait for all the work in the GPU's queue
        self.events = []  # ("record", n) and ("wait", n), for a wait that ends at the nth event

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        reads_gpu = any(isinstance(x, FakeTensor) for x in tensors)
        target = options.get("device")
        names_gpu = any(isinstance(x, torch.device) and x.type == "cuda" for x in (*arguments, target))
        if not reads_gpu and not names_gpu:
            return operator(*arguments, **options)
        if operator.namespace == "aten":
            if operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
                with self:  # under inference_mode, an operator such as `to` arrives before it is broken up
                    return operator.decompose(*arguments, **options)
            self.operators.append(operator.overloadpacket.__name__)

        if operator is aten._local_scalar_dense.default:
            self.waits.append(operator)
            return torch.ones((), dtype=arguments[0].dtype).item()
        if operator is aten._to_copy.default and target and target.type != arguments[0].device.type:
            if not options.get("non_blocking"):
                self.waits.append(operator)
            with self._fake_mode if target.type == "cuda" else nullcontext():
                return torch.ones(
                    arguments[0].shape, dtype=options.get("dtype") or arguments[0].dtype, device=target
                )
        if any(x.ndim and not isinstance(x, FakeTensor) for x in tensors):
            self.waits.append(operator)  # it copies a host tensor, such as a list of indices
        # An operator whose result's shape depends on values, such as `nonzero`, raises an error here.
        with self._fake_mode:
            return operator(*arguments, **options)

    def record_event(self):
        number = sum(kind == "record" for kind, _ in self.events)
        self.events.append(("record", number))
        return SimpleNamespace(synchronize=lambda: self.events.append(("wait", number)))


@contextmanager
def _cuda_device_guard():
    """Indexing switches to a tensor's device. A CPU build cannot for CUDA, so `meta` lends its way."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA] = guards[_META]
    try:
        yield
    finally:
        guards[_CUDA] = None


@contextmanager
def fake_gpu(properties):
    if sys.platform != "linux" or torch.backends.cuda.is_built():
        pytest.skip("the fake GPU needs PyTorch's CPU build for Linux")
    gpu = FakeGpu()
    stand_ins = {
        "cuda.is_available": lambda: True,
        "cuda.device_count": lambda: 1,
        "cuda.current_device": lambda: 0,
        "cuda._lazy_init": lambda: None,
        "cuda.device": lambda device: nullcontext(),
        "cuda.get_device_properties": lambda device=None: properties,
        "cuda.is_bf16_supported": lambda: True,
        "cuda.current_stream": lambda device=None: gpu,
        "backends.cuda.can_use_flash_attention": lambda question: properties.major >= 8,
        "backends.cuda.can_use_efficient_attention": lambda question: True,
        "utils._foreach_utils._foreach_supported_types": [torch.Tensor, torch.nn.Parameter, FakeTensor],
        "cuda.get_rng_state": lambda device: None,
        "cuda.set_rng_state": lambda state, device: None,
        "Generator": _CpuGenerator,
        "Tensor.backward": _give_gradients,
        "utils.swap_tensors": _swap_tensors,
        "Tensor.pin_memory": lambda tensor: tensor,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setattr(f"torch.{name}", stand_in)
        usable_kernels.cache_clear()
        with _cuda_device_guard(), gpu:
            try:
                yield gpu
            finally:
                usable_kernels.cache_clear()
