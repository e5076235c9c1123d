"""A user's program, written against the public API of commit 6742450. It must run unchanged on every later release.

Run it in a copy of `released/6742450`, with that folder's `hub` as the Hub cache.
"""

import json
from pathlib import Path

import specalign
from specalign import GenerationResult, SpeculativeDecoder, TextStream, UserError

TARGET = "example/target"
PROMPT = "Question 100"
EXPECTED = json.loads(Path("expected/answers.json").read_text())["eagle"]["token_ids"]


def every_loading_argument():
    decoder = SpeculativeDecoder.from_pretrained(
        target=TARGET,
        drafter=Path("run/export/eagle"),
        draft_shape="tree:7x3",
        verification="token",
        ssd=False,
        ssd_device=None,
        ssd_fan_out=24,
        ssd_damping=1.0,
        revision="main",
        device="cpu",
        dtype="float32",
        linear_kernel="stock",
        layer_kernel="stock",
        trust_remote_code=False,
    )
    assert decoder.draft_shape == "tree:7x3"
    assert {"linear", "layers", "verify"} <= decoder.kernel_path.keys()
    return decoder


def every_result_field(decoder):
    result = decoder.generate(PROMPT, 24, 0.0, None, None, 0, stop=(), stop_token_ids=None, repetition_penalty=None)
    assert isinstance(result, GenerationResult)
    assert (result.token_ids, result.finish_reason, result.is_lossy, result.ssd) == (EXPECTED, "length", False, None)
    assert result.text and result.accepted_length > 1 and 0 < result.acceptance_rate <= 1
    assert result.tokens_per_second > 0 and result.rounds_by_drafter["run/export/eagle"] > 0

    stopped = decoder.generate(prompt=[{"role": "user", "content": PROMPT}], stop_token_ids=[EXPECTED[1]])
    assert (stopped.token_ids, stopped.finish_reason) == (EXPECTED[:2], "stop")
    assert len(decoder.generate([5, 6, 7], max_new_tokens=3, stop_token_ids=[]).token_ids) == 3


def batches_and_streams(decoder):
    sampling = {"max_new_tokens": 8, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    batch = decoder.generate_batch(prompts=["a", PROMPT], seed=4, batch_size=2, verification_budget=None, **sampling)
    alone = decoder.generate(PROMPT, seed=5, **sampling)
    assert batch[1].token_ids == alone.token_ids

    with decoder.stream(prompt=PROMPT, seed=5, stop=(), stop_token_ids=None, **sampling) as stream:
        assert isinstance(stream, TextStream) and "".join(stream) == alone.text
    assert stream.result.token_ids == alone.token_ids

    stream = decoder.stream(PROMPT)
    next(stream)
    stream.cancel()
    assert stream.result.finish_reason == "cancelled"


def every_kind_of_drafter_and_shape():
    for drafter, shape in [
        (None, None),
        ("lookup", "chain:2"),
        ("layers:2", 2),
        ("example/draft", "chain:4@0.3"),
        ("run/checkpoints/distill/step-30", 3),
        ("run/checkpoints/unfinished/step-2", 3),
        ("run/export/eagle/speculators", 3),
        ("run/export/medusa", "auto+lookup"),
        (["run/export/eagle", "run/export/dspark", "lookup"], "auto"),
    ]:
        decoder = SpeculativeDecoder.from_pretrained(TARGET, drafter, shape, device="cpu")
        assert decoder.generate(PROMPT, 24).token_ids == EXPECTED, drafter
    assert decoder.generate_batch([PROMPT] * 2, 24, verification_budget=6)[1].token_ids == EXPECTED

    lossy = SpeculativeDecoder.from_pretrained(TARGET, "run/export/medusa", 3, verification="typical", device="cpu")
    assert lossy.generate(PROMPT, 4, temperature=1.0).is_lossy


def ssd():
    decoder = SpeculativeDecoder.from_pretrained(TARGET, "run/export/distill", 3, ssd=True, device="cpu")
    result = decoder.generate(PROMPT, 24)
    decoder.close()
    assert result.token_ids == EXPECTED
    assert 0 < result.ssd.hit_rate < 1 and result.ssd.hidden_share < 1 and result.ssd.failure is None


def mistakes():
    try:
        SpeculativeDecoder.from_pretrained(TARGET, "lookup", "no shape")
    except ValueError as error:
        assert isinstance(error, UserError)
    else:
        raise AssertionError("a bad draft shape was accepted")


if __name__ == "__main__":
    assert specalign.__version__
    decoder = every_loading_argument()
    every_result_field(decoder)
    batches_and_streams(decoder)
    every_kind_of_drafter_and_shape()
    ssd()
    mistakes()
    print("The program ran to its end.")
