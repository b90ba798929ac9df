"""How an op names its tensors to the dispatcher and to its backends."""

import dataclasses
import enum
from collections.abc import Mapping


class Role(enum.StrEnum):
    READ = enum.auto()  # An input of shape [..., width].
    PARAMETER = enum.auto()  # An input of shape [width], which all rows share.
    MASK = enum.auto()  # A bool input of shape [...]. False rows read as zeros and are written as zeros.
    WRITE = enum.auto()  # An output of shape [..., width].
    COLUMN_SUM = enum.auto()  # An output of shape [width], summed over the rows.


@dataclasses.dataclass(frozen=True)
class Operands:
    """The tensors of one pass in launch order, inputs first. Any but the first may be absent in a call."""

    kernel: str  # The name of this pass in each of the family's backend modules.
    roles: Mapping[str, Role]

    def named(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def inputs(self) -> list[str]:
        return self.named(Role.READ, Role.PARAMETER, Role.MASK)

    @property
    def outputs(self) -> list[str]:
        return self.named(Role.WRITE, Role.COLUMN_SUM)
