"""Builds the draft model with the adapter that training starts from."""

from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from specalign.drafters.build_context import BuildContext
from specalign.drafters.methods.distill.config import ADAPTER_WEIGHTS_FILE, adapter_folder
from specalign.drafters.methods.distill.model import LoraDraft
from specalign.drafters.methods.distill.settings import Settings
from specalign.target.adapters import require_whole_adapter


def initialise_drafter(settings: Settings, context: BuildContext) -> LoraDraft:
    """Returns the draft model with a warm-started adapter, or with a new one that changes nothing yet."""
    assert context.draft is not None  # `prepare` has checked
    module = LoraDraft(settings, context.draft, context.target)

    if context.start:
        folder = adapter_folder(context.start)
        require_whole_adapter(module.adapted, folder)
        set_peft_model_state_dict(module.adapted, load_file(folder / ADAPTER_WEIGHTS_FILE))
    return module
