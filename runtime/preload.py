"""Imported by the fork server, so that CPU workers start with these modules loaded."""

import atexit
import os
import sys

from runtime import processes

# transformers imports these if they are installed, for object detection and assisted generation.
# That would be a fifth of the start-up time. They stay importable for a user's workflow.
UNUSED_PACKAGES = ("scipy", "sklearn")

with processes.disable_gc():
    sys.modules.update(dict.fromkeys(UNUSED_PACKAGES, None))  # type: ignore[arg-type]
    import torch.distributed.checkpoint  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401  (and shared modules)

    from runtime import monitor, torch_engine, trainer_setup  # noqa: F401

    for name in UNUSED_PACKAGES:
        del sys.modules[name]

# The server holds the job's stdout open, and the interpreter's teardown would take half a second.
atexit.register(os._exit, 0)
