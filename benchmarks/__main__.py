"""Time archc beside ik_llama.cpp, llama.cpp, OpenVINO, ONNX Runtime GenAI and transformers' exports, on Linux.

Checkpoints, converted models, bundles and llama.cpp's filled caches are kept in the work folder, so only the
first run is long. Exits 1 if a runtime failed; a missed target is not a failure.
"""

import argparse
import shutil
import signal
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import limits, report
from benchmarks.engines.llama_library import BUILT_IN, library_in
from benchmarks.measure import Trial
from benchmarks.results import Results
from benchmarks.suites import SUITES, Sizes
from benchmarks.worker import BenchmarkError
from benchmarks.workshop import SOURCES, Model, Tools


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def absolute(text: str) -> Path:
    return Path(text).absolute()


def python(text: str) -> str:
    if not shutil.which(text):
        raise argparse.ArgumentTypeError(f"no such program: {text}")
    return text


def built_source(text: str) -> Path:
    if not library_in(Path(text)) or not Path(text, "include/llama.h").exists():
        raise argparse.ArgumentTypeError(f"{text} needs include/llama.h, and libllama.so in {' or '.join(BUILT_IN)}")
    return absolute(text)


def model_source(text: str) -> tuple[str, str]:
    if text in SOURCES:
        return text, SOURCES[text]
    if text.endswith(".json") and Path(text).is_file() and Path(text).stem not in SOURCES:
        return Path(text).stem, text
    raise argparse.ArgumentTypeError(f"{text} is neither one of {', '.join(SOURCES)} nor a .json file of another name")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, fromfile_prefix_chars="@")
    add = parser.add_argument_group("what to measure").add_argument
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    add("--models", nargs="+", type=model_source, default=SOURCES, help="names, or config files of other shapes")
    add("--quick", action="store_true", help="for tuning: three rounds, and no depth over 4,096")
    add("--rounds", type=count, help="default: 5")
    add("--max-depth", type=count, help="cap every depth")
    add("--threads", type=count, default=2)
    add("--prefill", type=count, default=512)
    add("--decode", type=count, default=32)
    add = parser.add_argument_group("peers (one that is not named is left out)").add_argument
    add("--llama-cpp", type=built_source, help="its source tree, with a CMake build of shared libraries in build/")
    add("--ik-llama-cpp", type=built_source, help="the same; its GGUF files are written with --llama-cpp")
    add("--peer-python", type=python, help="a Python with transformers and onnxscript")
    add("--genai-python", type=python, help="a Python with onnxruntime-genai, onnx-ir, torch and transformers 5.14")
    add("--openvino-python", type=python, help="a Python with openvino, nncf and optimum-intel")
    add = parser.add_argument_group("the run").add_argument
    add("--work", type=absolute, default="build/benchmarks", help="default: %(default)s")
    add("--out", type=absolute, help="for results.json, .md and .png; default: results or quick, in the work folder")
    add("--prepare", action="store_true", help="write everything that can be kept, and time nothing")
    add("--cached-only", action="store_true", help="leave out a mode of llama.cpp whose cache is not filled yet")
    add("--reuse-bundles", action="store_true", help="keep bundles that an earlier state of archc's source built")
    add("--wait-for", type=Path, metavar="FILE", help="feed the deep caches first, and start timing once FILE exists")
    return parser.parse_args()


def plan(options: argparse.Namespace) -> list[Trial]:
    tools = Tools(
        options.work,
        options.llama_cpp,
        options.ik_llama_cpp,
        options.peer_python,
        options.genai_python,
        options.openvino_python,
        options.reuse_bundles,
    )
    rounds = options.rounds or (3 if options.quick else 5)
    sizes = Sizes(options.prefill, options.decode, rounds, options.max_depth or (4096 if options.quick else None))
    models = [Model(name, source, tools) for name, source in dict(options.models).items()]
    return [
        Trial(suite, row, options.threads, options.cached_only)
        for suite in options.suites
        for model in models
        if SUITES[suite].takes(model.name)
        for row in SUITES[suite].rows(model, sizes)
    ]


def run(trials: list[Trial], options: argparse.Namespace) -> None:
    results = Results(options.out or options.work / ("quick" if options.quick else "results"))
    with ExitStack() as stack:
        for trial in trials:
            stack.enter_context(closing(trial))
        if options.wait_for:
            for trial in trials:
                trial.start_slow()
            print(f"ready; waiting for {options.wait_for}", flush=True)
            while not options.wait_for.exists():
                time.sleep(0.5)
        results.machine = limits.machine(options.threads)
        stack.callback(report.write, results)
        for suite in dict.fromkeys(trial.suite for trial in trials):
            start = time.monotonic()
            for trial in (trial for trial in trials if trial.suite == suite):
                cells = trial.cells()
                trial.close()
                results.seconds[suite] = round(time.monotonic() - start)
                results.save(*cells)
                for cell in cells:
                    print(suite, *filter(None, report.columns(cell).values()), sep=" | ", flush=True)
            print(f"{suite} took {results.seconds[suite]} s", flush=True)
    print(f"wrote {results.path.parent}")


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that stopped workers are not left behind
    trials = plan(options)
    if not trials:
        raise BenchmarkError("these suites have no row for these models and peers")
    if options.prepare:
        for trial in trials:
            with closing(trial):
                trial.prepare()
    else:
        run(trials, options)
    return int(any(trial.failed for trial in trials))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
