"""Truncated importance weights, for tokens that the policy itself did not quite sample."""

from dataclasses import replace

from upweight.losses.batch import Batch
from upweight.losses.numerics import bounded_exp, masked
from upweight.losses.records import Mean


def importance_weighted(batch: Batch, cap: float) -> tuple[Batch, dict[str, Mean]]:
    """The same log-probs, with each one's gradient times min(π_old / π_sampled, cap).

    So any loss is corrected, and its own ratios and clipping still start from π_old.
    """
    assert batch.sampled_logprobs is not None
    ratios = bounded_exp(masked(batch.old_logprobs.detach() - batch.sampled_logprobs, batch.mask))
    weights, values = ratios.clamp(max=cap), batch.logprobs.detach()
    metrics = {
        "importance_weight": Mean.of(weights, batch.mask),
        "importance_capped_share": Mean.of(ratios > cap, batch.mask),
    }
    return replace(batch, logprobs=values + weights * (batch.logprobs - values)), metrics
