"""Runs `prepare` in another process that is killed just before its Nth change to the disk."""

import multiprocessing
import os
import signal
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["rewardcli.services.prepare.run", "rewardcli.models.formats.nanogpt"]
)
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"}


def _child(config, fatal_step, steps, describing):
    from rewardcli import prepare

    def count(event, args):
        is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        # rmtree names files relative to an open folder, so those events lack the output's path.
        if event in _CHANGES or (is_write and str(config.output_dir) in str(args[0])):
            steps.value += 1
            if describing.value < 0 and str(args[0]).endswith("manifest.json"):
                describing.value = steps.value
            if steps.value == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    prepare(config)


def start(config, fatal_step=None, describing=None):
    steps, describing = _CONTEXT.RawValue("i", 0), describing or _CONTEXT.RawValue("i", 0)
    process = _CONTEXT.Process(target=_child, args=(config, fatal_step, steps, describing))
    process.start()
    return process, steps


def run(config, fatal_step=None, describing=None):
    """How many changes it began."""
    process, steps = start(config, fatal_step, describing)
    process.join()
    assert process.exitcode == (-signal.SIGKILL if steps.value == fatal_step else 0)
    return steps.value


def final_steps(config):
    """The numbers of a whole run's last changes, from the writing of the manifest on."""
    describing = _CONTEXT.RawValue("i", -1)
    steps = run(config, describing=describing)
    return range(describing.value, steps + 1)
