"""A job whose tasks only say where they ran, unless told to fail, die or wait."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from shardline import InputError


@dataclass(frozen=True)
class Chores:
    root: str
    behaviour: str = ""
    kind = "chores"
    tasks = 4
    most_threads = 1

    def with_threads(self, threads):
        return self

    def run(self, task):
        Path(self.root, f"{task}-{os.getpid()}").touch()
        if task == 0 and self.behaviour == "fail":
            raise InputError("The first task cannot be done.")
        if task == 0 and self.behaviour == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.behaviour != "end":
            time.sleep(600)
