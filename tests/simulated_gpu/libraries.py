"""NCCL as gloo that refuses host tensors, and bitsandbytes' CUDA binary as its own portable kernels."""

import importlib.abc
import importlib.util
import sys
import warnings
from functools import partial

import torch
import torch.distributed as dist

from tests.simulated_gpu import streams
from tests.simulated_gpu.device import SHAPES_ONLY, mapped, on_device, on_host, require, tensors

COLLECTIVES = [
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "barrier",
]
BITSANDBYTES = ["quantize_4bit", "quantize_blockwise", "optimizer_update_8bit_blockwise", "optimizer_update_32bit"]
c10d_library = torch.library.Library("c10d", "IMPL")
bitsandbytes_library = torch.library.Library("bitsandbytes", "IMPL")


def install():
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced
        for name in COLLECTIVES:
            c10d_library.impl(name, partial(_collective, name), "CUDA")
    start = dist.init_process_group

    def init_process_group(backend=None, *args, **kwargs):
        return start("gloo" if backend == "nccl" else backend, *args, **kwargs)

    dist.init_process_group = init_process_group
    dist.get_backend = lambda group=None: "nccl"  # or DeepSpeed would stage everything in host memory
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # a CPU build has no timer for CUDA
    sys.meta_path.insert(0, AfterImport("bitsandbytes.backends.cuda.ops", _replace_bitsandbytes_binary))


def _collective(name, *args):
    """It has ended when it returns."""
    require(all(tensor.is_cuda for tensor in tensors(args)), "Tensors must be CUDA and dense")
    outputs = args[0]
    streams.launch(f"nccl {name}", tensors(args), tensors(outputs))
    result = getattr(torch.ops.c10d, name).default(*mapped(on_host, args))
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None:
        dist.Work.unbox(work).wait()
    future = torch.futures.Future()
    future.set_result(tensors(outputs))
    done = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (outputs, done) if isinstance(result, tuple) else done


def _replace_bitsandbytes_binary(backend):
    """Its Python for CUDA runs as it is, down to the calls into its binary."""
    ops = torch.ops.bitsandbytes

    def dequantize(op, *args, out):
        if SHAPES_ONLY:
            streams.launch("dequantize", tensors(args), [out])
        else:
            result = _portable(op, *args)
            on_host(out).copy_(on_host(result).view(out.shape))

    def dequantize_4bit(packed, scales, block_size, quant_type, dtype, out):
        dequantize(ops.dequantize_4bit, packed, scales, block_size, quant_type, out.shape, dtype, out=out)

    backend._dequantize_blockwise_impl = partial(dequantize, ops.dequantize_blockwise)
    backend._dequantize_4bit_impl = dequantize_4bit
    backend._gemm_4bit_kernel_impl = backend._dequant_linear_fallback
    for name in BITSANDBYTES:
        bitsandbytes_library.impl(name, partial(_portable, getattr(ops, name)), "CUDA", allow_override=True)


def _portable(op, *args, **kwargs):
    # The real kernels take raw addresses, and check nothing.
    require(all(t.is_cuda for t in tensors(args)), f"CUDA error: an illegal memory access was encountered ({op})")
    with torch._C._DisableAutocast(), torch._C._DisableTorchDispatch(), torch.compiler.set_stance("force_eager"):
        if SHAPES_ONLY:
            result = op(*mapped(partial(torch.empty_like, device="meta"), args))
            result = mapped(partial(torch.empty_like, device="cuda"), result)
        else:
            result = mapped(on_device, op(*mapped(on_host, args), **mapped(on_host, kwargs)))
    updated = args[2:5] if "optimizer_update" in str(op) else ()  # the weights and both moments
    streams.launch(str(op), tensors(args), tensors((result, updated)))
    return result


class AfterImport(importlib.abc.MetaPathFinder):
    """Patches a module once it is imported. Most jobs never import it, and doing so takes seconds."""

    def __init__(self, name, patch):
        self.name, self.patch = name, patch

    def find_spec(self, name, path, target=None):
        if name != self.name:
            return None
        self.name = None  # so that the usual finders answer the next line
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self.patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec
