"""``mldevices sim``."""

import os
import signal
from argparse import ArgumentParser, Namespace

from mldevices.devices.free import parse_size


def run(args: Namespace, parser: ArgumentParser) -> int:
    from mldevices.sim.cuda import launch, settings

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("give a command, as in: mldevices sim -- pytest")
    if not 1 <= args.gpus <= settings.MOST_GPUS:
        parser.error(f"--gpus must be from 1 to {settings.MOST_GPUS}")
    memory = min(parse_size(args.memory, "--memory"), 1 << 62)
    code = launch.run(command, args.gpus, memory, args.report)
    if code < 0:  # End as the command did, so that a shell sees the signal.
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code
