"""TensorRT's runtime objects, by their documented rules. What an engine computes is left to the test."""

from functools import partial
from types import SimpleNamespace

from archc.runtime.runners.tensorrt.contexts import Contexts
from archc.runtime.runners.tensorrt.runner import EngineRunner
from archc.runtime.runners.tensorrt.settings import DECODE, Settings

TRT = SimpleNamespace(ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED="user"))


class Context:
    """Shapes lie in the profile, a call is captured only after it has run once, and a graph dies with its bindings."""

    def __init__(self, engine):
        self.engine, self.profile, self.scratch = engine, None, None
        self.shapes, self.addresses, self.changes, self.warm = {}, {}, 0, False

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile
        return stream in self.engine.driver.queued

    def set_device_memory(self, address, size):
        self.scratch = size

    def set_input_shape(self, name, shape):
        self.shapes[name], limits = shape, self.engine.settings
        most = {"input_ids": limits.tokens, "wanted": limits.wanted}.get(name)
        rows = limits.state_rows if name.startswith("layers.") else 0
        return shape[0] <= (rows or limits.rows) and (not most or shape[1] <= (1 if self.profile == DECODE else most))

    def set_tensor_address(self, name, address):
        self.addresses[name], self.changes, self.warm = address, self.changes + 1, False
        return True

    def execute_async_v3(self, stream):
        assert self.scratch >= self.engine.device_memory_size_v2
        assert self.warm or stream not in self.engine.driver.captured
        self.warm = True
        self.engine.driver.enqueue(partial(self._compute, self.changes), stream)
        self.engine.enqueued.append(self)
        return True

    def _compute(self, changes):
        assert changes == self.changes
        self.engine.compute(self.shapes, self.addresses)


class Engine:
    """`compute(shapes, addresses)` is one call. `enqueued` has the context of each that TensorRT itself was given."""

    device_memory_size_v2 = 64

    def __init__(self, compute, settings, driver):
        self.compute, self.settings, self.driver, self.enqueued = compute, settings, driver, []

    def create_runtime_config(self):
        return SimpleNamespace(set_execution_context_allocation_strategy=lambda _: None)

    def create_execution_context(self, config):
        return Context(self)


def open_engine(compute, driver, gpu, signature, details):
    """The runner, and its engine."""
    engine, log = Engine(compute, Settings(**details["settings"]), driver), SimpleNamespace(errors=lambda: "the reason")
    contexts = Contexts(TRT, None, engine, log, gpu, replays=bool(details["plugins"]))
    return EngineRunner(contexts, gpu, signature, details, taps=False), engine
