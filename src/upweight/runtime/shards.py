"""Models whose transformer blocks are divided among the processes, with FSDP2.

Embeddings, heads and vision towers stay whole in every process: the engines read them directly,
and how often a tower runs depends on the data.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, share_comm_ctx
from torch.distributed.tensor import DTensor, distribute_tensor

from upweight.errors import OutOfStep, UserError
from upweight.runtime import processes

Result = TypeVar("Result")

_numbers = count()
_stacks: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Each sharded list of blocks, under a number that is the same in every process."""


def shard(model: nn.Module, device: torch.device) -> None:
    """Gradients are summed over the processes, as the loop expects."""
    mesh = init_device_mesh(device.type, (get_world_size(),))
    stacks = stacks_of(model)
    if not stacks:
        raise UserError("This model has no list of blocks to shard. Use --parallel ddp.")
    for stack in stacks:
        for block in stack:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
            block.set_gradient_divide_factor(1.0)
            block.set_force_sum_reduction_for_comms(True)
            block.set_reduce_scatter_unused_params(True)
        for earlier, block in zip([stack[0], *stack], stack, strict=False):
            # By default it follows the process's own history of passes, which differs.
            block.set_modules_to_backward_prefetch([earlier])
        _stacks[number := next(_numbers)] = stack
        stack[0].register_forward_pre_hook(partial(_Turns.begin, number), prepend=True)
        stack[-1].register_forward_hook(_Turns.end)
    share_comm_ctx([block for stack in stacks for block in stack])
    model.to(device)


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This process's part, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """All processes must ask together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def part_of(full: Tensor, like: Tensor) -> Tensor:
    """This process's part of a whole tensor, were it divided like a weight."""
    if not isinstance(like, DTensor):
        return full.to(like.device)
    divided = distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return divided.to_local().clone()


def joined(part: Tensor, like: Tensor) -> Tensor:
    """The reverse of `part_of`, on the CPU. Processes other than the first get an empty tensor."""
    if isinstance(like, DTensor):
        part = DTensor.from_local(
            part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).full_tensor()
    return torch.empty(0) if processes.rank() else part.detach().cpu()


@contextmanager
def gathered() -> Iterator[None]:
    """For saving: meanwhile the first process's models are whole, with their blocks on the CPU."""
    places = [
        (module, name, weight)
        for _, stack in sorted(_stacks.items())
        if any(weight.requires_grad for weight in stack.parameters())
        for module in stack.modules()
        for name, weight in module.named_parameters(recurse=False)
    ]
    try:
        for module, name, weight in places:
            setattr(module, name, nn.Parameter(joined(local(weight), weight), weight.requires_grad))
        yield
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)


def taking_turns(work: Callable[..., Result]) -> Callable[..., Result]:
    """Let each process make as many forward passes as its own share of the work needs.

    A pass needs every process's shards. So before each, all say which stack they are about to
    run, and those that want another, or have finished, only lend their shards.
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
    peers: ClassVar[processes.World | None] = None
    within_pass: ClassVar[bool] = False

    @classmethod
    def begin(cls, stack: int, *_: Any) -> None:
        if cls.peers:
            cls.within_pass = True
            cls.wait_for(stack)

    @classmethod
    def end(cls, *_: Any) -> None:
        cls.within_pass = False

    @classmethod
    def wait_for(cls, own: int | None) -> None:
        """Lend shards until it is the turn of stack `own` or, with None, until all are done."""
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
