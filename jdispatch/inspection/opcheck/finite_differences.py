"""A directional derivative from function values alone, with an error bound for each element.

No one step suits every function: a long one crosses kinks, and a short one drowns in rounding. So a
whole ladder of steps is tried, and each element takes the rung on which it is most certain.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

_SAFETY = 4
_MOST_ROUNDINGS = 32
"""How many units in the last place a function's own rounding may amount to."""


@dataclasses.dataclass(frozen=True)
class Slope:
    value: np.ndarray
    error: np.ndarray
    """Infinite where nothing is known."""
    is_flat: np.ndarray
    """Where no step changed the function."""
    scale: np.ndarray
    """The magnitude that the function's rounding is relative to."""


def rms(values: np.ndarray) -> float:
    finite = np.abs(values[np.isfinite(values)])
    largest = finite.max(initial=0)
    return float(largest * np.sqrt(np.mean((finite / largest) ** 2))) if largest else 0.0


@np.errstate(all="ignore")
def slope(along: Callable[[float], np.ndarray], eps: np.ndarray) -> Slope:
    """The derivative at 0 of `along`, whose values are vectors with the rounding errors `eps`."""
    rungs = int(np.clip(-np.log2(eps.min(initial=1)) - 7, 6, 26))
    steps = 2.0 ** -np.arange(2, 2 + rungs)[:, None]
    centre = along(0.0)
    ahead, behind = (np.stack([along(sign * h) for h in steps[:, 0]]) for sign in (1, -1))
    rise = ahead - behind
    central = rise / (2 * steps)
    bend = (ahead + behind - 2 * centre) / steps
    # Richardson's extrapolation. What it leaves of `bend` is the jump in slope at a nearby kink.
    value = (4 * central[1:] - central[:-1]) / 3
    kink = np.abs(2 * bend[1:] - bend[:-1])
    steps, rise = steps[1:], np.abs(rise)

    sizes = np.abs([centre, *ahead[:3], *behind[:3]])
    scale = np.where(np.isfinite(sizes), sizes, 0).max(0)
    rounding = eps * (scale + np.nan_to_num(np.abs(value))) / steps
    change = np.abs(np.diff(value, axis=0))
    error = np.maximum(np.concatenate([change[:1], change]), np.concatenate([change, change[-1:]]))
    error = np.maximum(error, kink) + rounding

    # Where only some steps change nothing, the least change seen may be the function's resolution.
    is_flat = (rise == 0).all(0)
    quantum = np.where(rise > 0, rise, np.inf).min(0)
    error += np.where((rise == 0).any(0) & ~is_flat, quantum / steps, 0)
    # Long steps may agree on a trend that is not the derivative, so no shorter one may contradict.
    noise = _MOST_ROUNDINGS * (rounding + eps * rms(scale) / steps)
    for rung in range(len(steps) - 1):
        excess = np.abs(value[rung + 1 :] - value[rung]) - noise[rung + 1 :]
        error[rung] = np.maximum(error[rung], excess.max(0))

    error[np.isnan(error)] = np.inf
    best = error.argmin(0), np.arange(centre.size)
    known = np.isfinite(error[best])
    return Slope(np.where(known, value[best], 0), _SAFETY * error[best], is_flat & known, scale)
