"""Turns exceptions into the few lines that the terminal shows."""

import re
import traceback

from omegaconf.errors import OmegaConfBaseException

from specalign.utils.errors import LOST_RANK, UserError, first_line, is_out_of_memory

# Where the useful part of Hydra's message ends. Its advice to add an unknown key with + would lead to another error.
_HYDRA_ADVICE = re.compile(r"\s*(To append to your config|Config search path|full_key:|See https).*", re.DOTALL)
# How gloo and NCCL fail inside DeepSpeed's collectives, once another rank has exited.
_LOST_RANK = re.compile(r"gloo.*Connection (closed|reset) by peer|ncclRemoteError")
_MAX_QUOTED_CHARACTERS = 160  # of an out-of-memory error


def config_error(error: BaseException) -> UserError:
    """Converts an error of Hydra or OmegaConf to a `UserError` that says where to find the valid keys."""
    message = _HYDRA_ADVICE.sub("", str(error))
    if isinstance(error.__cause__, OmegaConfBaseException):
        message += f": {first_line(error.__cause__)}"
    if "Key 'preset' not in" in message:
        message += "\nThe first line of a preset's file must be `# @package _global_`."
    return UserError(
        f"Bad setting: {message}\n"
        "`python -m specalign --help` lists the common keys, and `python -m specalign --cfg job` prints all of them."
    )


def explain(error: Exception) -> str:
    """Returns the cause and the remedy of an error that a user can mend, and the traceback of any other."""
    if isinstance(error, UserError):
        return f"error: {error}"
    if is_out_of_memory(error):
        return (
            f"error: Out of memory: {first_line(error)[:_MAX_QUOTED_CHARACTERS]}\n"
            "Finished work is kept. The same command with stage=plan names settings that fit, such as a lower "
            "generate.batch_size, train.batch_size or eval.max_loaded."
        )
    if isinstance(error, RuntimeError) and _LOST_RANK.search(str(error)):
        return f"error: {LOST_RANK}"
    if isinstance(error, OSError):
        return f"error: {error}\nCheck the path, its permissions and the free space. Finished work is kept."
    return traceback.format_exc().rstrip()
