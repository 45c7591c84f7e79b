"""The compiled loops that round weights to int8 and int4.

The verifier rounds the original weights again, perhaps on another machine or in a later release, and must get the same
codes. So the order of every sum is fixed, and the loops are vectorised across LANES groups.
"""

import numpy as np
from numba import njit

GROUP = 32
LANES = 64
PARTS = 8  # a group's sum is that of this many interleaved partial sums
# With so few levels, it often pays to clip a group's peak or to leave room above it. These are tried for the peak.
INT4_PEAKS = np.array([-8.6, -8.3, -8.0, -7.7, -7.4, -7.0, 7.0, 7.4], np.float32)
ZERO = np.float32(0)

compiled = njit(nogil=True, error_model="numpy")


@compiled
def _code(x: np.float32, scale: np.float32, low: np.float32, high: np.float32) -> np.float32:
    code = np.rint(x / scale)
    return min(max(code, low), high) if code == code else ZERO


@compiled
def _transpose(groups: np.ndarray, block: np.ndarray) -> None:
    for lane in range(min(LANES, len(groups))):
        for i in range(GROUP):
            block[i, lane] = groups[lane, i]


@compiled
def _search_scales(block: np.ndarray, importance: np.ndarray, peaks: np.ndarray, scales: np.ndarray) -> None:
    """Fit a scale by weighted least squares to the codes that each of INT4_PEAKS gives, and keep the best."""
    fit, norm = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    least, trial = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    for lane in range(LANES):
        least[lane], scales[lane] = np.inf, peaks[lane] / np.float32(-8)
    for level in INT4_PEAKS:
        for lane in range(LANES):
            fit[lane], norm[lane], trial[lane] = ZERO, ZERO, peaks[lane] / level
        for part in range(PARTS):
            for lane in range(LANES):
                part_fit = part_norm = ZERO
                for i in range(0, GROUP, PARTS):
                    x = block[part + i, lane]
                    code = _code(x, trial[lane], np.float32(-8), np.float32(7))
                    part_fit += importance[part + i, lane] * code * x
                    part_norm += importance[part + i, lane] * code * code
                fit[lane] += part_fit
                norm[lane] += part_norm
        for lane in range(LANES):
            scale = fit[lane] / norm[lane]
            error = -fit[lane] * scale  # up to a constant
            scales[lane], least[lane] = (scale, error) if error < least[lane] else (scales[lane], least[lane])


@compiled
def choose_scales(groups: np.ndarray, importance: np.ndarray, scales: np.ndarray) -> None:
    """For groups [count, GROUP]: searched for int4, or with an empty `importance` the signed peak over 127."""
    block, weights = np.zeros((GROUP, LANES), np.float32), np.zeros((GROUP, LANES), np.float32)
    search = len(importance) > 0
    peaks, found = np.zeros(LANES, np.float32), np.zeros(LANES, np.float32)
    for first in range(0, len(groups), LANES):
        _transpose(groups[first:], block)
        for lane in range(LANES):
            peaks[lane] = block[0, lane]
        for i in range(1, GROUP):
            for lane in range(LANES):
                x = block[i, lane]
                peaks[lane] = x if (abs(x) > abs(peaks[lane])) | (x != x) else peaks[lane]
        if search:
            _transpose(importance[first:], weights)
            _search_scales(block, weights, peaks, found)
        for lane in range(min(LANES, len(groups) - first)):
            scales[first + lane] = found[lane] if search else peaks[lane] / np.float32(127)


@compiled
def write_codes(groups: np.ndarray, scales: np.ndarray, low: np.float32, high: np.float32, codes: np.ndarray) -> None:
    for group in range(len(groups)):
        scale = scales[group]
        for i in range(groups.shape[1]):
            codes[group, i] = np.int32(_code(groups[group, i], scale, low, high))
