"""An encoded program, ready to run where its arrays are."""

from typing import Any

from cukern._base import call_log
from cukern._cuda import runtime
from cukern._dispatch import Array
from cukern._vm.cuda import Launcher
from cukern._vm.interpreter import Interpreter
from cukern._vm.isa import Opcode
from cukern._vm.linker import Executable
from cukern._vm.timeline import Event, Timeline

HOST_SMS = 8


def default_sms(device: int | None) -> int:
    return HOST_SMS if device is None else runtime.gpu(device).multiprocessors


class Machine:
    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.runner = Interpreter(executable) if executable.device is None else Launcher(executable)

    def run(self, *args: Any) -> None:
        """Takes the arguments of `Launcher.run`."""
        with call_log.call("vm", self.executable.device):
            call_log.note(f"{len(self.executable.instructions)} instructions on {self.executable.sms} SMs")
            self.runner.run(*args)

    def profile(self, sequences: Array | None = None) -> Timeline:
        executable, (starts, ends) = self.executable, self.runner.times(sequences).T.tolist()
        opcodes = [Opcode(each).name.upper() for each in executable.instructions["header"]["opcode"].tolist()]
        events = tuple(map(Event, executable.sm_of.tolist(), executable.steps.tolist(), opcodes, starts, ends))
        name = "the NumPy interpreter" if executable.device is None else runtime.gpu(executable.device).name
        return Timeline(events, executable.sms, name)
