"""What each figure of a report means. report.json stores these sentences, and report.html shows them."""

DEFINITIONS = {
    "acceptance_rate": "accepted draft tokens / drafted tokens; for a tree, over the depth offered",
    "accepted_length": "tokens emitted per target pass after the prefill, the target's own token included",
    "acceptance_by_position": "of the rounds that offered position k, the share that accepted it (cumulative)",
    "conditional_acceptance_by_position": "the same, among the rounds that also accepted every earlier position",
    "chain_acceptance_by_position": "acceptance_by_position of this checkpoint drafting a chain",
    "calibration_error_by_position": "a chain with confidences only: the mean gap, in ten bins, between the foretold "
    "and the observed share of drafts accepted through position k",
    "looping_share": "the share of answers in which over a quarter of the runs of 8 tokens repeat an earlier one",
    "accepted_length_without_loops": "accepted_length over the other answers",
    "tokens_per_second": "measured, prefill and its one token excluded",
    "speedup": "tokens_per_second over plain decoding's: same kernels, same prompts, taking turns in one run",
    "end_to_end_speedup": "the same with the prefill included, the drafter's too",
    "replayed": "acceptance comes from drafting along one stored pass of the target, and nothing was timed",
    "estimated_*": "not measured: a timed checkpoint of the same drafter and shape, scaled by accepted length",
    "accepted_length_gain": "accepted_length minus that of the drafter's start, on the same prompts",
    "matches_plain": "greedy only: the share of answers equal to plain decoding's, token for token",
    "differences": "greedy only: where each other answer first differs, and the gap between the two tokens' logits",
    "by_*": "accepted_length and speedup over the rounds of one category, or one range of context lengths",
    "sweep_results": "tokens_per_second is of all rows together, intervals are over batches, and mean_rows is how many "
    "rows a pass held, since some finish early",
    "backend": "whose decoder was measured: specalign's own, or a serving engine's by its own counters and clock",
    "matches_specalign": "an engine, greedy only: the share of its answers equal to those of specalign's decoder",
    "forecasts": "not measured: a power law fitted to a drafter's learning curve on the validation rows, and "
    "extrapolated to more data at the same epochs",
    "variants": "the drafters of one method, by the settings in which they differ",
    "refresh": "accepted_length on new prompts over that on held-out rows of the drafter's own corpus; due if the "
    "ratio is below 0.9 and its interval excludes 1, and not_due if the whole interval is at 0.9 or above",
    "verdict": "faster or slower where the speedup's interval excludes 1, and otherwise unclear",
    "*_interval": "95% percentile bootstrap over prompts, paired for comparisons",
}
