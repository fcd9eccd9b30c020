"""One exported graph of a module, with its weights, constants and results sorted out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.tree_util import KeyPath
from torch.export.graph_signature import InputKind, OutputKind

from interop.aten.registry import Lowering
from interop.functions import detaching, nesting
from interop.functions.backwards import Backwards
from interop.functions.exporting import export
from interop.functions.grad_mode import GradMode
from interop.functions.interpreter import Interpreter
from interop.functions.sizes import Sizes
from interop.functions.state import State, held_tensors
from interop.tensors.convert import to_jax
from jaxcache.memory.collection import without_collecting
from jaxcache.memory.walk import flatten


class Program:
    """`module(*inputs[0], **inputs[1])`, with `tensors` at their paths in `inputs`.

    Attributes:
        weights: For each of the module's tensors that is read, its place among the graph's inputs.
        changed: For each that is changed, by its name in a checkpoint, its place in the results.
    """

    def __init__(
        self,
        state: State,
        inputs: Any,
        tensors: Mapping[KeyPath, torch.Tensor],
        dynamic: Sequence[dict[int, Any]],
        lowerings: Mapping[Any, Lowering],
    ) -> None:
        self._state, self._lowerings = state, lowerings
        self._backwards = Backwards(self._run_backward)
        lowerings = {**lowerings, **detaching.LOWERINGS, **self._backwards.lowerings}

        def call(*traced: torch.Tensor) -> Any:
            return self._trace(
                *nesting.with_leaves(inputs, dict(zip(tensors, traced, strict=True)))
            )

        with without_collecting(), torch.inference_mode(False):
            with state.snapshot.restored(is_traced=True):
                program = export(state.module, call, list(tensors.values()), dynamic, lowerings)
            self._interpreter = Interpreter(program.graph_module, lowerings)
            if missing := self._interpreter.missing:
                lines = (f"  {name}: {'; '.join(places)}" for name, places in missing.items())
                advice = "these operators have no lowering. Give one for each in operators="
                raise NotImplementedError("\n".join([advice, *lines]))
            with state.snapshot.restored(is_traced=False), jax.ensure_compile_time_eval():
                self._read_inputs(program)
            self._read_outputs(program)
        self.is_random = self._interpreter.is_random
        outputs = self._outputs.build([np.zeros(()) for _ in self._outputs.arrays])
        nesting.register_containers((inputs, outputs))
        self._run = jax.jit(self._run_flat)

    def __call__(self, weights: Any, inputs: Sequence[Any], key: Any) -> tuple[Any, dict[str, Any]]:
        """The module's outputs, and the new values of what it changes."""
        taken = self._state.take(weights, self.weights)
        results = self._run(taken, inputs, key if self.is_random else None)
        outputs = self._outputs.build([results[i] for i in self._results])
        return outputs, {name: results[i] for name, i in self.changed.items()}

    def _run_flat(self, weights: list[Any], inputs: list[Any], key: Any) -> list[Any]:
        values = self._constants | dict(
            zip((*self.weights.values(), *self._examples), (*weights, *inputs), strict=True)
        )
        return self._interpreter([values[i] for i in range(len(values))], key)

    def _trace(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """The outputs' tensors, and then those that the module assigned, which export loses."""
        module, mode = self._state.module, GradMode()
        before = held_tensors(module)
        with mode, self._backwards.recorded(mode):
            results, self._outputs = flatten(module(*args, **kwargs), check=False)
        after = {path: mode.current(x) for path, x in held_tensors(module).items()}
        self._replaced = {path: x for path, x in before.items() if after.get(path) is not x}
        self._assigned = [path for path in self._replaced if path in self._state.names]
        lost = [x for x in self._assigned if x not in after or after[x].shape != before[x].shape]
        if added := after.keys() - before.keys():
            lost += added & module.state_dict(keep_vars=True).keys()
        if lost:
            raise ValueError(_LOST.format(lost[0]))
        return *map(mode.current, results), *(after[path] for path in self._assigned)

    def _read_inputs(self, program: Any) -> None:
        nodes = program.graph.find_nodes(op="placeholder")
        self.weights: dict[str, int] = {}
        self._constants: dict[int, Any] = {}
        self._examples: dict[int, Any] = {}
        self._captured: list[torch.Tensor] = []
        for i, (node, spec) in enumerate(
            zip(nodes, program.graph_signature.input_specs, strict=True)
        ):
            path = (spec.target or "").removeprefix("module.")
            if spec.kind == InputKind.USER_INPUT:
                self._examples[i] = node.meta["val"]
            elif not node.users:
                self._constants[i] = None
            elif path in self._replaced and path not in self._assigned:
                raise ValueError(_LOST.format(path))
            elif path in self._state.names:
                self.weights[path] = i
            elif spec.kind == InputKind.BUFFER:
                self._constants[i] = self._state.computed(path)
            else:
                self._captured.append(program.constants[spec.target])
                self._constants[i] = to_jax(self._captured[-1])
        self.sizes = Sizes(list(self._examples.values()), program.range_constraints)

    def _read_outputs(self, program: Any) -> None:
        specs = program.graph_signature.output_specs
        own = [i for i, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
        self._results = own[: len(own) - len(self._assigned)]
        changed = {
            spec.target.removeprefix("module."): i
            for i, spec in enumerate(specs)
            if spec.kind
            not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN)
        } | dict(zip(self._assigned, own[len(self._results) :], strict=True))
        if unsaved := [path for path in changed if path not in self._state.names]:
            raise ValueError(_LOST.format(unsaved[0]))
        self.changed = {self._state.names[path][0]: i for path, i in changed.items()}

    def _run_backward(self, fn: Callable[..., Any], arrays: Any, dtypes: Any) -> Any:
        module = torch.nn.Module()
        module.forward = fn
        tensors = [torch.empty(x.shape, dtype=d) for x, d in zip(arrays, dtypes, strict=True)]
        inputs: Any = tuple(tensors), {}
        program = Program(State(module), inputs, nesting.leaves_of(inputs), (), self._lowerings)
        if program.is_random:
            raise NotImplementedError("it draws at random")
        if any(map(self._state.holds, program._captured)):
            raise NotImplementedError("it reads a tensor of the module that it did not save")
        return program({}, arrays, None)[0]


_LOST = (
    "the module changes {!r}, which can be returned only if it is in the state_dict and keeps its "
    "shape"
)
