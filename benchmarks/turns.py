"""Pairs measurements. A machine's speed drifts by more than the monitor costs, so processes take turns on one core."""

import json
import os
import random
import subprocess
import sys
from time import perf_counter

import torch

_padding = []


def keep_to_one_core():
    if hasattr(os, "sched_setaffinity") and not torch.cuda.is_available():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def shift_heap():
    """Where a job's memory lands changes its speed, and would otherwise be the same in every round."""
    chance = random.SystemRandom()
    _padding.extend(bytearray(chance.randrange(2 ** chance.randrange(4, 17))) for _ in range(500))


class Turns:
    """Counts only the time between being told to go on and handing back."""

    def __init__(self):
        self.seconds, self._start = 0.0, perf_counter()

    def now(self):
        """A clock that stands still between turns."""
        return self.seconds + perf_counter() - self._start

    def take(self):
        print("waiting", flush=True)
        sys.stdin.readline()
        self._start = perf_counter()

    def end(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds += perf_counter() - self._start


def run_in_turns(arguments, names):
    """Starts `python -m *arguments NAME` for each name. Each takes its turns, and then prints one line of JSON."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Shuffled, so that any gain from starting first goes to each alike.
    shuffled = random.sample(list(names), len(names))
    processes = {name: subprocess.Popen([sys.executable, "-m", *arguments, name], **pipes) for name in shuffled}
    answers = {name: process.stdout.readline() for name, process in processes.items()}
    while waiting := [name for name in names if answers[name] == "waiting\n"]:
        # Whoever goes first is shuffled, so that none always follows the same other.
        for name in random.sample(waiting, len(waiting)):
            print(file=processes[name].stdin, flush=True)
            answers[name] = processes[name].stdout.readline()
            if answers[name] != "waiting\n":
                processes[name].wait()
    if failed := [name for name, process in processes.items() if process.wait()]:
        sys.exit(f"{' '.join(arguments)} failed with {', '.join(failed)}")
    return {name: json.loads(answers[name]) for name in names}
