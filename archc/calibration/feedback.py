"""Rounding a matrix one column at a time, with the later columns making up for each one's error.

Frantar et al., "GPTQ" (arXiv:2210.17323), in the form of Chee et al., "QuIP" (arXiv:2307.13304). For inputs X, a row's
error e costs |X e|² = e' H e. With H = R R' and R upper triangular, that is the sum over the columns j of
(e[0] R[0, j] + ... + e[j] R[j, j])². Each code is chosen in turn to make its own term the smallest.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from archc.weights.calibrated import FARTHEST, FORMAT, distances
from archc.weights.quantize import Quantized, quantize
from archc.weights.rounding import GROUP, LANES, compiled

# A group is rounded with its peak at each of these codes, and again with the scale refitted. The cheapest is kept.
PEAKS = np.array([-9.6, -9.1, -8.7, -8.4, -8.2, -8, -7.8, -7.6, -7.4, -7.2, -7, -6.6, 6.7, 7, 7.3, 7.7], np.float32)
LEAST_DAMPING = 0.05
SAMPLING_NOISE = 1.25  # the damping that is added for as many tokens as inputs, and in proportion for others


class Feedback:
    """The order of the columns, and how their errors bear on each other, for matrices that have these inputs."""

    def __init__(self, inputs: Tensor) -> None:
        """`inputs` is [tokens, inputs]."""
        array = inputs.numpy()  # NumPy computes only half of a symmetric product
        products = functional.pad(torch.from_numpy(array.T @ array), (0, -inputs.shape[1] % GROUP) * 2)
        squares = products.diagonal()
        # Few tokens show correlations that other text does not have, and miss channels that it uses.
        damping = LEAST_DAMPING + SAMPLING_NOISE * inputs.shape[1] / len(inputs)
        typical = squares[squares > 0].median() if squares.any() else 1.0
        squares += damping * (squares + typical)
        # The columns that matter most go first, since the most others are then left. A group's columns stay together.
        within = squares.view(-1, GROUP).sort(descending=True, stable=True)
        self.groups = within.values[:, 0].argsort(descending=True, stable=True)
        self.columns = (within.indices[self.groups] + GROUP * self.groups[:, None]).flatten()
        backwards = self.columns.flip(0)
        self.factor = torch.linalg.cholesky(products[backwards][:, backwards] / typical).flip(0, 1)

    def rounded(self, matrix: Tensor) -> Quantized:
        """Rows [outputs, inputs] in int4. One that would end up too far from the original is rounded plainly."""
        outputs, inputs = matrix.shape
        padded = functional.pad(matrix.float(), (0, len(self.columns) - inputs, 0, -outputs % LANES))
        codes, scales = self._rounded_in_order(padded.T[self.columns])
        codes, scales = codes[self.columns.argsort()].T[:outputs, :inputs], scales[self.groups.argsort()].T[:outputs]
        found, plain = Quantized(FORMAT, codes.contiguous(), scales.contiguous()), quantize(matrix, FORMAT)
        # The margin is for the verifier's sums, which another machine may take in another order.
        return found.where(distances(found, plain, matrix) <= 0.99 * FARTHEST, plain)

    def _rounded_in_order(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Codes [inputs, outputs] and scales [groups, outputs]. Each of `columns` is replaced by its error."""
        codes = torch.empty(columns.shape, dtype=torch.int8)
        scales = torch.empty(len(self.groups), columns.shape[1])
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            for group, first in enumerate(range(0, len(columns), GROUP)):
                span = slice(first, first + GROUP)
                own = self.factor[span, span].contiguous()
                carried = torch.linalg.solve_triangular(own, self.factor[:first, span], upper=True, left=False)
                wanted = torch.addmm(columns[span], carried.T, columns[:first])
                arrays = wanted.numpy(), own.numpy(), codes[span].numpy(), scales[group].numpy()
                for task in [pool.submit(_round_group, *arrays, thread, threads) for thread in range(threads)]:
                    task.result()
                columns[span] -= codes[span] * scales[group]
        return codes, scales


@compiled
def _round_group(
    wanted: np.ndarray, factor: np.ndarray, codes: np.ndarray, scales: np.ndarray, thread: int, threads: int
) -> None:
    """One thread's share of the rows of a group [GROUP, outputs], LANES of them at a time."""
    block, tried = np.empty((GROUP, LANES), np.float32), np.empty((GROUP, LANES), np.float32)
    peaks, trial = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    least, best = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    for first in range(thread * LANES, len(scales), threads * LANES):
        peaks[:], least[:], best[:] = 0, np.inf, 0
        for column in range(GROUP):
            for lane in range(LANES):
                x = block[column, lane] = wanted[column, first + lane]
                peaks[lane] = x if abs(x) > abs(peaks[lane]) else peaks[lane]
        for attempt in range(2 * len(PEAKS)):
            if attempt % 2:
                _fit_scales(block, factor, tried, trial)
            else:
                for lane in range(LANES):
                    trial[lane] = _in_bfloat16(peaks[lane] / PEAKS[attempt // 2])
            costs = _try_scales(block, factor, trial, tried)
            for lane in range(LANES):
                if costs[lane] < least[lane]:
                    least[lane], best[lane] = costs[lane], trial[lane]
        _try_scales(block, factor, best, tried)
        for lane in range(LANES):
            scales[first + lane] = best[lane]
        for column in range(GROUP):
            for lane in range(LANES):
                codes[column, first + lane] = np.int32(tried[column, lane])


@compiled
def _fit_scales(block: np.ndarray, factor: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    """The scales that suit these codes best, by least squares. They can make a dominant column nearly exact."""
    fit, norm = np.zeros(LANES, np.float32), np.zeros(LANES, np.float32)
    for column in range(GROUP):
        weight = factor[column, column] ** 2
        for lane in range(LANES):
            fit[lane] += weight * codes[column, lane] * block[column, lane]
            norm[lane] += weight * codes[column, lane] * codes[column, lane]
    for lane in range(LANES):
        scales[lane] = _in_bfloat16(fit[lane] / norm[lane]) if norm[lane] else 0


@compiled
def _in_bfloat16(x: np.float32) -> np.float32:
    """Veltkamp's splitting, which leaves the eight leading bits."""
    shifted = x * np.float32(2**16 + 1)
    return shifted - (shifted - x)


@compiled
def _try_scales(block: np.ndarray, factor: np.ndarray, scales: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Write the codes that these scales give, and return what each row's errors then cost."""
    costs, aims = np.zeros(LANES, np.float32), block.copy()
    errors = np.empty(LANES, np.float32)
    for column in range(GROUP):
        weight = factor[column, column]
        for lane in range(LANES):
            code = np.rint(aims[column, lane] / scales[lane])
            code = min(max(code, np.float32(-8)), np.float32(7)) if code == code else np.float32(0)
            codes[column, lane] = code
            errors[lane] = block[column, lane] - code * scales[lane]
            term = (aims[column, lane] - code * scales[lane]) * weight
            costs[lane] += term * term
        for later in range(column + 1, GROUP):
            share = factor[column, later] / factor[later, later]
            for lane in range(LANES):
                aims[later, lane] += share * errors[lane]
    return costs
