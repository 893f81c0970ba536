"""What to change about sampling. One report gives one direction, and names only settings in use."""

from collections.abc import Sequence
from dataclasses import replace

from rewardcli.dataset.manifest import Settings
from rewardcli.quality.check import Check

_TOO_NARROW, _TOO_WIDE = ("loops", "duplicates", "variety"), ("shortcuts",)


def with_sampler_advice(checks: Sequence[Check], settings: Settings | None) -> list[Check]:
    """Samples can be both too alike and too strange. Narrowing would make the first fault worse."""
    warned = {check.name for check in checks if check.status == "warn"}
    if names := warned.intersection(_TOO_NARROW):
        advice = _widening(settings)
    else:
        names, advice = warned.intersection(_TOO_WIDE), _narrowing(settings)
    return [
        replace(check, detail=f"{check.detail} {advice}".rstrip()) if check.name in names else check
        for check in checks
    ]


def _widening(settings: Settings | None) -> str:
    if settings is None:
        return "If --temperature, --top-k or --top-p narrowed the sampling, loosen them."
    narrowed = [
        f"--{flag} from {value:g}"
        for flag, value, is_narrow in (
            ("temperature", settings.temperature, settings.temperature < 1),
            ("top-k", settings.top_k, True),
            ("top-p", settings.top_p, settings.top_p != 1),
        )
        if value is not None and is_narrow
    ]
    if narrowed:
        return f"Raise {' and '.join(narrowed)}."
    return (
        "No flag narrowed the sampling, so this is the base model's own habit. If it was tuned on "
        "a reward, check it with `rewardcli compare`."
    )


def _narrowing(settings: Settings | None) -> str:
    if settings and settings.temperature > 1:
        return f"Lowering --temperature from {settings.temperature:g} may also help."
    if settings and (settings.temperature == 0 or settings.top_k or (settings.top_p or 1) < 1):
        return ""
    return "Sampling with --top-k may also help."
