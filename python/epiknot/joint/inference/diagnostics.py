"""Rank-normalised R-hat and bulk effective sample size (Vehtari and others 2021)."""

import numpy as np
from scipy import special

from epiknot.frames import FloatArray


def diagnose(draws: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The bulk ESS and R-hat of each parameter, from draws by chain, draw and parameter."""
    half = draws.shape[1] // 2
    series = draws.transpose(2, 0, 1)
    split = np.concatenate([series[:, :, :half], series[:, :, -half:]], axis=1)
    bulk = _compute_normal_scores(split)
    folded = _compute_normal_scores(np.abs(split - np.median(series, axis=(1, 2), keepdims=True)))
    with np.errstate(divide="ignore", invalid="ignore"):
        ess = _compute_ess(bulk)
        rhat = np.maximum(_compute_rhat(bulk), _compute_rhat(folded))
    # A constant parameter gets an ESS of 1 and an infinite R-hat.
    stuck = np.ptp(split, axis=2).max(axis=1) == 0
    return np.where(stuck, 1.0, ess), np.where(stuck | np.isnan(rhat), np.inf, rhat)


def _compute_normal_scores(split: FloatArray) -> FloatArray:
    flat = split.reshape(len(split), -1)
    count = flat.shape[1]
    order = np.argsort(flat, axis=1)
    ordered = np.take_along_axis(flat, order, axis=1)
    indices = np.arange(count)
    # Rejections repeat a draw; ties share the mean of their first and last ranks.
    first = np.maximum.accumulate(np.where(np.diff(ordered, prepend=-np.inf) > 0, indices, 0), axis=1)
    ends = np.where(np.diff(ordered, append=np.inf) > 0, indices, count - 1)
    last = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
    table = special.ndtri((np.arange(2 * count - 1) / 2 + 1 - 3 / 8) / (count + 1 / 4))
    compute_scores = np.empty_like(flat)
    np.put_along_axis(compute_scores, order, table[first + last], axis=1)
    return compute_scores.reshape(split.shape)


def _compute_variances(split: FloatArray) -> tuple[FloatArray, FloatArray]:
    within = split.var(axis=2, ddof=1).mean(axis=1)
    length = split.shape[2]
    return within, within * (length - 1) / length + split.mean(axis=2).var(axis=1, ddof=1)


def _compute_rhat(split: FloatArray) -> FloatArray:
    within, total = _compute_variances(split)
    return np.sqrt(total / within)


def _compute_ess(split: FloatArray) -> FloatArray:
    """Geyer's initial monotone sequence, on autocorrelations pooled over the chains."""
    length = split.shape[2]
    count = split[0].size
    within, total = _compute_variances(split)
    size = 1 << (2 * length - 1).bit_length()
    power = np.abs(np.fft.rfft(split - split.mean(axis=2, keepdims=True), size)) ** 2
    covariance = np.fft.irfft(power.mean(axis=1), size)[:, : 2 * ((length - 1) // 2)] / length
    rho = 1 - (within[:, None] - covariance) / total[:, None]
    rho[:, 0] = 1
    pairs = rho[:, ::2] + rho[:, 1::2]
    is_positive = np.logical_and.accumulate(pairs[:, :-1] > 0, axis=1)
    following = np.take_along_axis(rho, 2 * is_positive.sum(axis=1, keepdims=True), axis=1)[:, 0]
    time = (
        2 * (np.minimum.accumulate(pairs[:, :-1], axis=1) * is_positive).sum(axis=1)
        - 1
        + np.maximum(following, 0)
    )
    return count / np.maximum(time, 1 / np.log10(count))
