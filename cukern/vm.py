"""A virtual machine in one persistent kernel, and its NumPy interpreter."""

from cukern._vm.listing import DeadlockError
from cukern._vm.operands import float8
from cukern._vm.program import Program

__all__ = ["DeadlockError", "Program", "float8"]
