"""What an optimizer cannot do with flat pieces of the weights, as DeepSpeed and FSDP1 give it."""

from ...rule import ir
from ...rule.samples import stride_of
from ..options import PER_WEIGHT_LIMIT
from ..ranks.partners import Share
from ..weights.definition import OptimizerView
from ..weights.flags import traced
from ..weights.plan import Planner


def refusal(what: str, share: Share, way_out: str = "Use FSDP2's fully_shard instead") -> ValueError:
    wrapper = "DeepSpeed's ZeRO or a similar wrapper" if share.wrapper == "DeepSpeed" else share.wrapper
    return ValueError(
        f"{what}, but {wrapper} gives this optimizer only flat pieces of the weights. {way_out}"
    )


def check_flat(opt: OptimizerView, share: Share) -> None:
    name, settings, planner = opt.definition.name, opt.settings, Planner(opt)
    traces = [traced(planner.flags(group), "f32", 2) for group in range(len(opt.groups))]
    for trace in traces:
        # FSDP1 steps all ranks' pieces together, so sums over the whole optimizer are right there.
        of_tensors = [x for x in ir.walk(trace.roots) if x.op in ("reduce", "call") or stride_of(x)]
        if of_tensors or (trace.spans_weights and share.wrapper == "DeepSpeed"):
            way_out = "Use an elementwise optimizer such as AdamW, or FSDP2's fully_shard"
            raise refusal(f"{name}, with these options, needs norms or sums of whole weights", share, way_out)
    per_weight = {
        "track_norms": settings.track_norms,
        'skip_nonfinite="weight"': settings.skip_nonfinite == "weight",
        PER_WEIGHT_LIMIT: any(map(settings.clips_each_weight, opt.groups)),
    }
    for option in filter(per_weight.get, per_weight):
        raise refusal(f"{option} needs the norms of whole weights", share)
    if settings.max_grad_norm is not None:
        way_out = "Pass max_grad_norm=None, and use the wrapper's own gradient clipping"
        raise refusal("max_grad_norm needs the norm of all gradients", share, way_out)
    if share.wrapper == "DeepSpeed":  # it steps one group at a time, and the model has copies of the weights
        if settings.skip_spikes is not None:
            raise refusal("skip_spikes needs all gradients at once", share)
        if settings.skip_nonfinite:
            raise refusal("skip_nonfinite needs all gradients at once", share)
        if settings.ema_decay is not None:
            raise refusal("ema_decay needs the model's own weights", share)
