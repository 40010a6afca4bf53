"""Models whose transformer blocks are divided among the processes, with FSDP2.

Embeddings, heads and vision towers stay whole in every process: the engines read them directly,
and how often a tower runs depends on the data. So do norms and biases, which are small, and which
autocast leaves in fp32.

Some builds of torch lack `torch.distributed`, so it is imported only where something is sharded.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from upweight.errors import OutOfStep, UserError
from upweight.runtime import processes
from upweight.runtime.stored_shards import StoredShards

Result = TypeVar("Result")
Stored = Tensor | StoredShards

_say_once = cache(logging.getLogger(__name__).info)
_numbers = count()
_stacks: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Each sharded list of blocks, under a number that is the same in every process."""


def shard(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Blocks are gathered in `dtype`, and their gradients are summed in fp32.

    Nothing is exchanged yet, so the processes need not call this at the same time.
    """
    from torch.distributed import group
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule, fully_shard, share_comm_ctx

    # Experts that get no token in one process would leave its exchange of gradients short.
    fills_gaps = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
    if not fills_gaps and any("expert" in name for name, _ in model.named_parameters()):
        raise UserError("Sharding a mixture of experts needs torch 2.13. Or use --parallel ddp.")
    assert group.WORLD
    mesh = DeviceMesh.from_group(group.WORLD, device.type)
    stacks = stacks_of(model)
    if not stacks:
        raise UserError("This model has no list of blocks to shard. Use --parallel ddp.")
    for stack in stacks:
        for block in stack:
            fully_shard(
                block,
                mesh=mesh,
                reshard_after_forward=True,
                mp_policy=_precision(block, dtype),
                ignored_params=set(block.parameters()) - set(divided_weights(block)),
            )
            block.set_gradient_divide_factor(1.0)
            block.set_force_sum_reduction_for_comms(True)
            if fills_gaps:
                block.set_reduce_scatter_unused_params(True)
        for earlier, block in zip([stack[0], *stack], stack, strict=False):
            # The default follows the order of earlier passes, which differs between processes.
            block.set_modules_to_backward_prefetch([earlier])
        _stacks[number := next(_numbers)] = stack
        stack[0].register_forward_pre_hook(partial(_Turns.begin, number), prepend=True)
        stack[-1].register_forward_hook(_Turns.end)
    share_comm_ctx([block for stack in stacks for block in stack])
    model.to(device)


def divided_weights(block: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in block.parameters() if weight.ndim > 1]


def _precision(block: nn.Module, dtype: torch.dtype) -> Any:
    """Autocast would round the matrices anyway, so gathering them rounded changes no product."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if any(not w.requires_grad and w.dtype != dtype for w in divided_weights(block)):
        return MixedPrecisionPolicy()  # The model keeps these in fp32 on purpose.
    return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's part, sharing its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """The unsharded tensor. All processes must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def part_of(full: Stored, like: Any) -> Tensor:
    """This process's shard of a whole tensor, sharded as the weight `like` is."""
    if isinstance(full, StoredShards):
        return local(full.read_like(like))
    if not is_sharded(like):
        return full.to(like.device)
    from torch.distributed.tensor import distribute_tensor

    divided = distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return divided.to_local().clone()


def as_shard_of(part: Tensor, like: Any) -> Tensor:
    """Wrap this process's shard in a DTensor that is sharded as the weight `like` is."""
    return type(like).from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


@contextmanager
def kept_gathered(model: nn.Module, dtype: torch.dtype, free_bytes: int) -> Iterator[None]:
    """Gather the blocks once, if they fit in half of every process's `free_bytes`.

    Meanwhile each process runs them without the others, and no weight may change.
    """
    stacks = {number: s for number, s in sorted(_stacks.items()) if s in stacks_of(model)}
    blocks = [block for stack in stacks.values() for block in stack]
    size = dtype.itemsize * sum(w.numel() for block in blocks for w in divided_weights(block))
    if 2 * size > min(processes.gather(free_bytes)):
        _say_once("The whole model does not fit, so it is gathered for each decoded token.")
        yield
        return
    try:
        _Turns.gathered = set(stacks)
        for block in blocks:
            block.set_reshard_after_forward(False)
            block.unshard()
        yield
    finally:
        _Turns.gathered = set()
        for block in blocks:
            block.set_reshard_after_forward(True)
            block.reshard()


@contextmanager
def gathered() -> Iterator[None]:
    """For saving: meanwhile the first process's models are whole, with their blocks on the CPU."""
    places = [
        (module, name, weight)
        for _, stack in sorted(_stacks.items())
        if any(weight.requires_grad for weight in stack.parameters())
        for module in stack.modules()
        for name, weight in module.named_parameters(recurse=False)
        if is_sharded(weight)
    ]
    try:
        for module, name, weight in places:
            full = whole(weight.detach())
            kept = torch.empty(0) if processes.rank() else full.cpu()
            setattr(module, name, nn.Parameter(kept, weight.requires_grad))
        yield
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)


def taking_turns(work: Callable[..., Result]) -> Callable[..., Result]:
    """Let each process make as many forward passes as its own share of the work needs.

    A pass needs every process's shards. So before each, all announce the stack that they will run
    next, and those that want another, or have finished, only take part in the all-gathers.
    """
    peers = processes.world()

    def take_turns(*args: Any) -> Result:
        _Turns.peers = peers
        try:
            return work(*args)
        except Exception as error:
            if _Turns.within_pass and not isinstance(error, OutOfStep):
                raise OutOfStep(f"A sharded model failed within a pass: {error!r}") from error
            raise
        finally:
            if not _Turns.within_pass:
                _Turns.wait_for(None)
            _Turns.peers = None

    return take_turns


class _Turns:
    """Keeps the processes in step: decides which stack of blocks is gathered next."""

    peers: ClassVar[processes.World | None] = None
    within_pass: ClassVar[bool] = False
    gathered: ClassVar[set[int]] = set()
    """The stacks that every process holds whole for now."""

    @classmethod
    def begin(cls, stack: int, *_: Any) -> None:
        if cls.peers and stack not in cls.gathered:
            cls.within_pass = True
            cls.wait_for(stack)

    @classmethod
    def end(cls, *_: Any) -> None:
        cls.within_pass = False

    @classmethod
    def wait_for(cls, own: int | None) -> None:
        """Join others' all-gathers until the stack `own` is next or, with None, all are done."""
        while True:
            wanted = [stack for stack in processes.gather(own, cls.peers) if stack is not None]
            if (turn := min(wanted, default=None)) == own:
                return
            for block in _stacks[turn or 0]:
                block.unshard()
                block.reshard()


def stacks_of(module: nn.Module) -> list[Any]:
    """The outermost lists of modules that are not part of a vision tower."""
    if isinstance(module, nn.ModuleList):
        return [module] if len(module) and list(module[0].children()) else []
    children = (child for name, child in module.named_children() if not name.startswith("vis"))
    return [stack for child in children for stack in stacks_of(child)]
