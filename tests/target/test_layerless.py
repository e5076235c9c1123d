"""A target loaded without its layers has the embedding, final norm and logits of the whole one."""

import pytest
import tiny
import torch

from specalign.target.layerless import LayerlessTarget
from specalign.target.placement import Placement
from specalign.target.source import ModelSource

OTHER_FAMILIES = {
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.25},
    "phi": {},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
}


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *OTHER_FAMILIES])
def test_the_last_layers_output_gives_the_models_logits(tmp_path, family):
    source = ModelSource.find(str(tiny.make_model(tmp_path, family, **OTHER_FAMILIES.get(family, {}))))
    whole = tiny.load(tmp_path, linear="stock", layers="stock")
    outputs = []
    with whole.layers[-1].register_forward_hook(lambda _, __, output: outputs.append(output)):
        expected = whole(torch.tensor([[3, 9, 200]])).logits
    last_output = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]

    with tiny.loaded_shapes() as shapes:
        target = LayerlessTarget.load(source, Placement.choose(source, "cpu"))
    torch.testing.assert_close(target.head.logits(target.final_states(last_output)), expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(target.head.embedding_weight, whole.head.embedding_weight)
    assert target.head.config.num_hidden_layers == 4

    # The second is GPT-2's table of positions.
    assert {shape for shape in shapes if len(shape) > 1} - {(256, 64)} == {(tiny.NUM_TOKENS, 64)}
