"""Which heads of a transformers attention layer a rank holds."""

from dataclasses import dataclass

from torch import nn

from graphfence.distributed.group import Group
from graphfence.distributed.plan import split
from graphfence.errors import InputError

_WIDTHS = ("v_head_dim", "head_dim", "head_size")


@dataclass(frozen=True, slots=True)
class Heads:
    count: int
    held: range
    kv_count: int
    kv_held: range

    def counters(self) -> dict[str, int]:
        """This rank's values for the attributes in which attention layers count their heads."""
        query, kv = len(self.held), len(self.kv_held)
        return {
            "num_heads": query,
            "num_attention_heads": query,
            "num_key_value_heads": kv,
            "num_key_value_groups": query // kv,
        }


def heads_of(block: nn.Module, features: int, group: Group) -> Heads | None:
    """This rank's heads of a block whose output projection takes `features`, if it has heads."""
    width = next((vars(block)[name] for name in _WIDTHS if vars(block).get(name)), None)
    if not isinstance(width, int) or features % width:
        return None
    count, shared = features // width, getattr(block, "num_key_value_groups", 1)
    kv_count = count // shared
    if group.size > count:
        raise InputError(f"{group.size} ranks, but {count} heads: use {count} ranks or fewer")
    if group.size <= kv_count:
        kv = split(kv_count, group.size)[group.rank]
        return Heads(count, range(kv.start * shared, kv.stop * shared), kv_count, kv)
    # transformers gives each KV head equally many query heads, so a rank gets one KV head.
    teams = split(group.size, kv_count)
    head, team = next(each for each in enumerate(teams) if group.rank in each[1])
    own = split(shared, len(team))[team.index(group.rank)]
    held = range(head * shared + own.start, head * shared + own.stop)
    return Heads(count, held, kv_count, range(head, head + 1))
