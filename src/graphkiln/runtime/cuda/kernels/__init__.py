"""Write each group of nodes as source in the Triton language, in the several ways that tuning chooses between.

Only numbers and our own words enter that source, never a name from the model.
"""

from graphkiln.runtime.cuda.fusion import Group, Kind
from graphkiln.runtime.cuda.kernels.attention import attention_tactics
from graphkiln.runtime.cuda.kernels.library import library_tactics
from graphkiln.runtime.cuda.kernels.maps import map_tactics
from graphkiln.runtime.cuda.kernels.plain import plain_tactic
from graphkiln.runtime.cuda.kernels.products import product_tactics
from graphkiln.runtime.cuda.kernels.reductions import reduction_tactics
from graphkiln.runtime.cuda.kernels.selection import selection_tactics
from graphkiln.runtime.cuda.kernels.tactic import Tactic, Target


def tactics_for(group: Group, target: Target) -> list[Tactic]:
    """The likeliest to be fastest comes first."""
    if not target.own_kernels:
        return [plain_tactic(group, target)]
    if group.kind == Kind.PRODUCT:
        return product_tactics(group, target) + library_tactics(group, target)
    writers = {
        Kind.ATTENTION: attention_tactics,
        Kind.MAP: map_tactics,
        Kind.REDUCTION: reduction_tactics,
        Kind.SELECTION: selection_tactics,
    }
    return writers[group.kind](group, target)
