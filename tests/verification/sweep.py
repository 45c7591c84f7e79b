"""No false alarms: `python -m tests.verification.sweep` verifies many seeds of each flagship in each precision."""

import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import archc
from archc.options import DTYPES
from tests.building import EXAMPLES, FLAGSHIPS


def verified(name, dtype, seed, folder, **options):
    """The seed draws both the weights and the prompts."""
    bundle = archc.build(
        EXAMPLES / f"{name}.arch", folder, dtype=dtype, seed=seed, max_context=512, verify=False, **options
    )
    return archc.verify(bundle, seed=seed)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=FLAGSHIPS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--cache-dtype")
    given = parser.parse_args()
    alarms = 0
    for dtype in given.dtypes:
        for name in given.models:
            with TemporaryDirectory() as folder:
                options = {"folder": Path(folder, name), "target": given.target, "cache_dtype": given.cache_dtype}
                reports = [verified(name, dtype, seed, **options) for seed in range(given.seeds)]
            checks = dict.fromkeys(check for report in reports for check in report.worst)  # not all have flips
            worst = ", ".join(
                f"{check} {max(report.worst.get(check, 0) for report in reports):.2g}" for check in checks
            )
            passed = sum(report.passed for report in reports)
            widened = sum(bool(report.widened) for report in reports)
            print(f"{name} {dtype}: {passed} of {len(reports)} passed, {widened} widened; {worst}", flush=True)
            for seed, report in enumerate(reports):
                if not report.passed:
                    alarms += 1
                    print(f"seed {seed} {report.summary()}")
    return alarms


if __name__ == "__main__":
    sys.exit(1 if main() else 0)
