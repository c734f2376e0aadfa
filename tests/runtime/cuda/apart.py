"""Give each buffer an allocation of its exact size. Within the arena, compute-sanitizer would see no overrun."""

import weakref
from dataclasses import replace

import numpy as np
import torch
from cuda.bindings import driver as cu

from graphkiln.runtime.cuda.device.driver import checked
from graphkiln.runtime.cuda.device.interface import Placed, Step, rounded_up
from graphkiln.runtime.cuda.kernels.tactic import COUNTERS, FAULTS, SCRATCH, LibraryCall
from graphkiln.runtime.cuda.views import View


class Allocation:
    def __init__(self, nbytes):
        address = checked(cu.cuMemAlloc(nbytes))
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (int(address), False),
            "version": 3,
        }
        weakref.finalize(self, cu.cuMemFree, address).atexit = False


def kept_apart(real):
    """`Schedule.steps`, with a step before that fills the allocations and one after that gives the results back."""

    def steps(schedule, tactics, *memory):
        if schedule.down == slice(0, rounded_up(0)):  # the tuner is timing one group
            return real(schedule, tactics, *memory)
        homes, found = {}, []
        owners = [tactic for tactic in tactics for _ in tactic.calls]
        for step, owner in zip(real(schedule, tactics, *memory), owners, strict=True):
            arguments = [moved(each, owner, homes) for each in step.arguments]
            found.append(Step(step.call, arguments, [0, *(earlier + 1 for earlier in step.after)]))
        pairs = list(homes.values())
        results = [(new, old) for old, new in pairs if old.block is memory[0] and old.start < schedule.down.stop]
        return [copying(pairs, []), *found, copying(results, range(len(found) + 1))]

    return steps


def moved(argument, owner, homes):
    if isinstance(argument, int) or (buffer := argument.view.buffer) in (COUNTERS, FAULTS):
        return argument
    nbytes = owner.scratch if buffer is SCRATCH else buffer.nbytes
    if (key := (buffer, buffer is SCRATCH and owner)) not in homes:
        whole = View.allocate(np.dtype(np.uint8), [nbytes])
        own = torch.as_tensor(Allocation(nbytes), device="cuda")
        homes[key] = replace(argument, view=whole), Placed(whole, own, 0)
    return replace(argument, block=homes[key][1].block, start=0)


def copying(pairs, after):
    def copy(*tensors):
        for source, target in zip(tensors[::2], tensors[1::2], strict=True):
            target.copy_(source)

    return Step(LibraryCall(copy, ()), [each for pair in pairs for each in pair], list(after))
