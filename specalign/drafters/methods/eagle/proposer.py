"""Drafts with an EAGLE module, whose layer runs natively on a CPU where it can."""

import logging

from specalign.drafters.common.autoregressive_proposer import AutoregressiveProposer
from specalign.drafters.methods.eagle.model import Eagle, Eagle1
from specalign.drafters.methods.eagle.native import NativeLayer
from specalign.target.runner import ModelRunner

log = logging.getLogger(__name__)


class EagleProposer(AutoregressiveProposer):
    def __init__(self, module: Eagle, target: ModelRunner) -> None:
        super().__init__(module, target)

        if isinstance(module, Eagle1):
            # It uses the target's head, whose scale and cap are found by a pass that a graph could not capture.
            _ = target.head.logit_transform

        if target.layer_path.name == "native":
            if reason := NativeLayer.unsupported_reason(module):
                log.info("EAGLE's layer: stock (%s).", reason)
            else:
                self._native = NativeLayer(module)
