"""The forward algorithm, and the backward passes that leave one observation out or draw the states.

A *pattern* gives a state to each of a few consecutive steps, and repeats along the chain: step ``t`` takes
digit ``t % window``. So the model's terms at all the patterns hold each step's density at every value of the
steps that it reads.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from ts_ppl.model.enumeration import LEAST_TERM

IMPOSSIBLE = -1e30  # with -inf, a state that cannot be reached would make the gradient NaN


def _sum_out(values: Any, axis: int) -> Any:
    """``logsumexp`` of finite values along a short axis, which stays."""
    top = jax.lax.stop_gradient(values.max(axis, keepdims=True))
    return top + jnp.log(jnp.exp(values - top).sum(axis, keepdims=True))


@dataclass(frozen=True)
class ChainTable:
    """Each reader's ``terms``, ``(whole states, patterns, ...)``.

    Attributes:
        slots: For each term, ``step * lanes + lane`` of the last state that it reads; -1 if it reads none.
        absent: ``(steps, patterns)``: the pattern gives a value to a site that has none at that step.
        digits: The number of states, for each step of a pattern.
    """

    terms: Mapping[str, Any]
    slots: Mapping[str, np.ndarray]
    absent: np.ndarray
    lanes: int
    digits: tuple[int, ...]

    def _potentials(self, names: Sequence[str]) -> tuple[Any, Any]:
        """The sites' log density: ``(whole states,)``, and ``(steps, lanes, whole states, patterns)``."""
        shape = next(iter(self.terms.values())).shape[:2]
        flat = [
            jnp.moveaxis(jnp.maximum(self.terms[n], IMPOSSIBLE).reshape(*shape, -1), -1, 0) for n in names
        ]
        slots, count = [self.slots[name].ravel() for name in names], len(self.absent) * self.lanes
        shared = sum(
            terms[np.flatnonzero(at < 0), :, 0].sum(0) for terms, at in zip(flat, slots, strict=True)
        )
        # A reader's terms mostly fill consecutive slots, and are then added in one pass.
        sums: Any
        if len(names) <= 8 and all(at[0] >= 0 and (np.diff(at) == 1).all() for at in slots):
            pads = ([(at[0], count - 1 - at[-1]), (0, 0), (0, 0)] for at in slots)
            sums = sum(map(jnp.pad, flat, pads))
        else:
            places = np.concatenate(slots)
            sums = jax.ops.segment_sum(jnp.concatenate(flat), np.where(places < 0, count, places), count)
        forbidden = np.where(self.absent, IMPOSSIBLE, 0.0)[:, None, None]
        return shared, sums.reshape(-1, self.lanes, *shape) + forbidden

    def _pass(self, potentials: Any, backward: bool = False) -> tuple[Any, Any]:
        """At each step and pattern, the log of the sum over the earlier states of all the potentials so far;
        or ``backward``, of the sum over the later states of the later potentials. The last of these comes
        first, by itself, so that the others need not be stored if it is all that is used."""
        window, shape = len(self.digits), (*potentials.shape[1:3], *self.digits)

        def cycle(message: Any, potentials: Any) -> tuple[Any, Any]:
            messages: list[Any] = []
            for k in range(window)[:: -1 if backward else 1]:
                if backward:
                    messages.insert(0, message)
                    message = jnp.broadcast_to(_sum_out(message + potentials[k], 2 + k), shape)
                else:
                    messages.append(message := _sum_out(message, 2 + k) + potentials[k])
            return message, jnp.stack(messages)

        first = np.where(backward | (np.arange(math.prod(self.digits)) == 0), 0.0, IMPOSSIBLE)
        start = jnp.broadcast_to(first.reshape(self.digits), shape)
        last, stacked = jax.lax.scan(cycle, start, potentials.reshape(-1, window, *shape), reverse=backward)
        return last.reshape(potentials.shape[1:]), stacked.reshape(potentials.shape)

    def total(self, names: Sequence[str]) -> Any:
        """The log density of these sites, with the discrete ones among them summed out."""
        shared, potentials = self._potentials(names)
        total = logsumexp(shared + logsumexp(self._pass(potentials)[0], -1).sum(0))
        return jnp.where(total > IMPOSSIBLE / 2, total, -jnp.inf)

    def increments(self) -> Any:
        """The log density of each step's data given the earlier steps'. They sum to the total."""
        shared, potentials = self._potentials(list(self.terms))
        so_far = logsumexp(self._pass(potentials)[1], -1)
        if len(shared) == 1:
            return jnp.append(shared, jnp.diff(so_far, axis=0, prepend=0.0))
        return jnp.diff(logsumexp(jnp.vstack([shared, shared + so_far.sum(1)]), 1), prepend=0.0)

    @cached_property
    def _smoothed(self) -> tuple[Any, Any]:
        """The log density at each whole state, and given it, each slot's log probability of each pattern."""
        # An impossible state becomes possible when its observation is left out, so its term must be finite.
        finite = replace(self, terms={name: jnp.maximum(t, LEAST_TERM) for name, t in self.terms.items()})
        shared, potentials = finite._potentials(list(self.terms))
        joint = self._pass(potentials)[1] + self._pass(potentials, backward=True)[1]
        by_lane = logsumexp(joint[-1], -1)
        return shared + by_lane.sum(0), (joint - by_lane[..., None]).reshape(-1, *joint.shape[2:])

    def pointwise(self, name: str) -> Any:
        """The log density of each observation given all the others, as leave-one-out checks need it."""
        (whole, posterior), slots = self._smoothed, self.slots[name].ravel()
        terms = jnp.moveaxis(
            jnp.maximum(self.terms[name], LEAST_TERM).reshape(len(whole), -1, len(slots)), -1, 0
        )
        within = jnp.where(
            slots[:, None] < 0, terms[..., 0], -logsumexp(posterior[slots.clip(0)] - terms, -1)
        )
        return (logsumexp(whole) - logsumexp(whole - within, 1)).reshape(self.slots[name].shape)

    def draw(self, key: Any) -> tuple[Any, Any]:
        """A draw from the posterior: the number of a whole state, and of each ``(step, lane)``'s state."""
        shared, potentials = self._potentials(list(self.terms))
        filtered, keys = self._pass(potentials)[1], jax.random.split(key, len(potentials) + 2)
        whole = jax.random.categorical(keys[-1], shared + logsumexp(filtered[-1], -1).sum(0))
        filtered, states, window = filtered[:, :, whole], self.digits[0], len(self.digits)

        def back(pattern: Any, step: Any) -> tuple[Any, Any]:
            earlier, stride, key = step
            state = pattern // stride % states
            others = pattern[:, None] + stride * (np.arange(states) - state[:, None])
            choice = jax.random.categorical(key, jnp.take_along_axis(earlier, others, 1))
            return pattern + stride * (choice - state), state

        strides = states ** (window - 1 - np.arange(len(filtered)) % window)
        last = jax.random.categorical(keys[-2], filtered[-1])
        return whole, jax.lax.scan(back, last, (jnp.roll(filtered, 1, 0), strides, keys[:-2]), reverse=True)[
            1
        ]
