"""Every aten operation on CUDA tensors: CUDA's checks, and then the CPU's kernel on the same memory."""

import math
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from tests.simulated_gpu import attention, counts, device, differences, streams
from tests.simulated_gpu.device import HALF, SHAPES_ONLY, empty_like, mapped, on_device, on_host, require, tensors

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
FILLS = {"fill_", "zero_"}
LOOKUPS = {"embedding", "index_select", "gather", "index"}


@contextmanager
def below_the_dispatcher():
    """A kernel's own operations are hidden from autograd, autocast and any mode that watches the caller's."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():  # noqa: SIM117
        with torch.no_grad():
            yield


@contextmanager
def gpu_generator():
    """The CPU's kernels draw from the GPU's generator."""
    of_the_cpu = torch.get_rng_state()
    torch.set_rng_state(device.generator.get_state())
    try:
        yield
    finally:
        device.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_the_cpu)


def _is_among(tensor, others):
    return any(tensor is other for other in others)


# A GPU with shapes only still computes with token ids, labels and masks, since they decide shapes and branches.


def _holds_indices(tensor):
    return tensor.dtype in (torch.int64, torch.int32, torch.bool) and tensor.numel() <= 2**20


def _has_values(tensor):
    return _holds_indices(tensor) and (not tensor.is_cuda or vars(tensor.untyped_storage()).get("has_values", False))


def _mark(tensor, has_values):
    vars(tensor.untyped_storage())["has_values"] = has_values


class Kernel:
    """One operation. `body` takes the place of the CPU's kernel where CUDA's differs."""

    def __init__(self, op, body=None):
        self.op, self.body, self.schema = op, body, op._schema
        self.name = self.schema.name.removeprefix("aten::")
        self.is_out_variant = "out" in self.schema.overload_name
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        arguments = enumerate(self.schema.arguments)
        self.written = [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]
        self.known_results = {}  # meta tensors, by the shapes of the arguments

    def __call__(self, *args, **kwargs):
        with below_the_dispatcher():
            writes = tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in self.written])
            differences.check_devices(self.op, self.name, args, kwargs, writes)
            for cause in differences.causes_of_waits(self.name, args, kwargs):
                streams.wait(streams.current().clock, cause)
            if not self.body:
                differences.check_dtypes(self.name, args)
            if not SHAPES_ONLY:
                return self._with_values(args, kwargs, writes)
            given = tensors((args, kwargs))
            is_known = all(map(_holds_indices, given)) and all(map(_has_values, self._reads(args, given, writes)))
            result = (self._with_values if is_known else self._with_shapes)(args, kwargs, writes)
            for tensor in tensors((result, writes)):
                _mark(tensor, is_known)
            return result

    def _with_values(self, args, kwargs, writes):
        given = tensors((args, kwargs))
        aliases = {id(tensor): on_host(tensor) for tensor in given}
        if self.is_out_variant:  # the CPU's kernel cannot resize an alias
            aliases |= {id(out): torch.empty(0, dtype=out.dtype) for out in writes if not out.numel()}
        host_args, host_kwargs = mapped(lambda tensor: aliases[id(tensor)], (args, kwargs))
        if self._rounds_its_scalar(args):
            host_args = (host_args[0], host_args[1].to(args[0].dtype))
        if "device" in kwargs:
            host_kwargs["device"] = device.CPU

        with gpu_generator() if self.is_random and not kwargs.get("generator") else nullcontext():
            if self.name in differences.PRODUCTS and not self.body and given[0].dtype in HALF:
                result = self._product_in_fp32(host_args, host_kwargs, [aliases[id(out)] for out in writes])
            else:
                result = (self.body or self.op)(*host_args, **host_kwargs)

        for out in writes:
            if (alias := aliases[id(out)]).shape != out.shape:
                on_host(out.resize_(alias.shape)).copy_(alias)
        written = {id(aliases[id(out)]): out for out in writes}
        result = mapped(lambda tensor: written[id(tensor)] if id(tensor) in written else on_device(tensor), result)
        made = [tensor for tensor in tensors(result) if not _is_among(tensor, writes)]
        if self.name != "_local_scalar_dense" and any(tensor.numel() for tensor in given + made):
            streams.launch(self.name, self._reads(args, given, writes), writes + made)
        return result

    def _rounds_its_scalar(self, args):
        """A factor on the GPU is rounded to the 16 bits of the other. Only one in host memory keeps its width."""
        if self.name not in ("mul", "mul_", "div", "div_") or not all(isinstance(arg, Tensor) for arg in args):
            return False
        return args[0].dtype in HALF and args[0].ndim > 0 and args[1].is_cuda and args[1].ndim == 0

    def _product_in_fp32(self, args, kwargs, outs):
        """As a GPU accumulates. A CPU's 16-bit products are also very slow."""
        dtype = tensors(args)[0].dtype
        op = getattr(aten, self.name) if "out" in kwargs else self.op
        options = {key: value for key, value in kwargs.items() if key != "out"}
        result = op(*mapped(lambda tensor: tensor.float() if tensor.dtype in HALF else tensor, args), **options)
        if outs:
            return outs[0].resize_(result.shape).copy_(result)
        return mapped(lambda tensor: tensor.to(dtype), result)

    def _reads(self, args, given, writes):
        if self.name in FILLS:
            only_written = writes
        else:
            only_written = [out for out in writes if self.is_out_variant and not _is_among(out, args[:1])]
        return [tensor for tensor in given if tensor.is_cuda and not _is_among(tensor, only_written)]

    def _with_shapes(self, args, kwargs, writes):
        """No memory is touched, so that a run of any size can be counted."""
        if self.name == "_local_scalar_dense":
            return 0.0 if args[0].is_floating_point() else 1
        if self.name == "arange":
            writes[0].resize_(len(range(*map(int, args))))
        made = [] if writes else mapped(partial(empty_like, device="cuda"), self._meta_result(args, kwargs))
        self._count(args, kwargs, writes, tensors(made))
        if not self.schema.returns:
            return None
        if not writes:
            return made
        return writes[0] if len(self.schema.returns) == 1 else tuple(writes)

    def _meta_result(self, args, kwargs):
        if self.name == "masked_select":
            return args[0].new_empty(len(_picked(args[1].expand_as(args[0]))[0]), device="meta")
        if self.body is attention.efficient_backward:  # torch's own shapes know no grouped heads, but ours is flash too
            return *(empty_like(tensor, "meta") for tensor in args[1:4]), None
        if self.name == "index" and any(index.dtype == torch.bool for index in tensors(args[1])):
            args = (args[0], [each for index in args[1] for each in _picked(index)])
        key = repr(mapped(lambda tensor: ("tensor", tensor.shape, tensor.stride(), tensor.dtype), (args, kwargs)))
        if key not in self.known_results:
            args, kwargs = mapped(lambda t: empty_like(t, "meta") if t.is_cuda or t.ndim else t, (args, kwargs))
            self.known_results[key] = self.op(*args, **kwargs)
        return self.known_results[key]

    def _count(self, args, kwargs, writes, made):
        reads = [tensor for tensor in tensors(args[1:] if self.name in FILLS else args) if tensor.is_cuda]
        flops = 0
        if self.name in LOOKUPS:  # it reads only what it picks
            reads = made
        elif self.name == "scatter_":  # it touches a few elements of a large tensor
            reads, writes = [], []
        elif self.name in ("mm", "addmm", "addmm_", "bmm", "baddbmm"):
            flops = 2 * reads[-2].numel() * reads[-1].shape[-1]
        elif self.name.startswith("_fused_adam"):  # it writes the gradients only if it has scaled them
            weights, gradients, *moments = args[:4]
            writes = tensors([weights, moments, [] if kwargs.get("grad_scale") is None else gradients])
        streams.launch(self.name, reads, writes + made, flops)


def _picked(index):
    """A mask as the indices of its true elements. Any other index is kept."""
    if index is None or index.dtype != torch.bool:
        return [index]
    require(_has_values(index), "This shape depends on floats, which a GPU with shapes only does not compute.")
    return on_host(index).nonzero(as_tuple=True)


def copy_(target, source, non_blocking=False):
    with below_the_dispatcher():
        if target.is_meta or not target.numel():
            return target
        require(not source.is_meta, "Cannot copy out of meta tensor; no data!")
        copies_values = not SHAPES_ONLY or (_holds_indices(target) and _has_values(source))
        if target.is_cuda != source.is_cuda:
            _transfer(target, source, non_blocking, copies_values)
        elif not (target.is_set_to(source) and target.dtype == source.dtype):
            streams.launch("copy_", [source], [target])
            if copies_values:
                on_host(target).copy_(on_host(source))
        if SHAPES_ONLY:
            _mark(target, copies_values)
        return target


def _transfer(target, source, non_blocking, copies_values):
    """A copy over PCIe."""
    stream, in_host = streams.current(), source if target.is_cuda else target
    direction, pinned = "to device" if target.is_cuda else "from device", in_host.is_pinned()
    counts.copied_bytes[direction] += in_host.nbytes
    # The driver is done with pageable memory when the call returns, so that memory cannot race.
    reads, writes = [source] if source.is_cuda or pinned else [], [target] if target.is_cuda or pinned else []
    stream.enqueue("memcpy", reads, writes)
    if not non_blocking or not (pinned or target.is_cuda):
        streams.wait(stream.clock, f"a copy {direction}, {'pinned' if pinned else 'pageable'}")
    if not copies_values:
        return
    is_plain = target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()
    if non_blocking and pinned and source.is_cuda and is_plain:
        streams.start_download(target, source)
        return
    if pinned:
        streams.finish_downloads(stream.clock)
    on_host(target).data.copy_(on_host(source))


def set_(tensor, storage, offset, size, stride=()):
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, storage, offset, size, stride)


def resize_(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    storage, needed = tensor.untyped_storage(), (math.prod(size) + tensor.storage_offset()) * tensor.itemsize
    if needed > storage.nbytes():
        storage = torch.empty(needed, dtype=torch.uint8, device="cuda").untyped_storage()
    return set_(tensor, storage, tensor.storage_offset(), size, torch.empty(size, device="meta").stride())


# These take the CUDA tensors themselves, and make their own checks.
DIRECT = {
    "copy_": copy_,
    "resize_": resize_,
    "set_.source_Storage_storage_offset": set_,
    "set_.source_Storage": lambda tensor, storage: set_(tensor, storage, 0, [storage.nbytes() // tensor.itemsize], [1]),
    "set_.source_Tensor": lambda tensor, to: set_(
        tensor, to.untyped_storage(), to.storage_offset(), to.shape, to.stride()
    ),
    "record_stream": lambda tensor, stream: None,
    "scaled_dot_product_attention": attention.scaled_dot_product_attention,
}


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that replaces a general one
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, name = full_name.split("::")
            if namespace != "aten" or name in DIRECT or has_kernel(full_name, "CUDA"):
                continue
            if name in differences.KERNELS or name in differences.UNDIVIDED or has_kernel(full_name, "CPU"):
                base, _, overload = name.partition(".")
                op = getattr(getattr(aten, base), overload or "default")
                kernel = (
                    partial(op.redispatch, CPU_KEYS) if base in VIEWS else Kernel(op, differences.KERNELS.get(name))
                )
                library.impl(name, kernel, "CUDA")
        for name, kernel in DIRECT.items():
            library.impl(name, kernel, "CUDA")
        library.impl("scaled_dot_product_attention", attention.scaled_dot_product_attention, "AutogradCUDA")
