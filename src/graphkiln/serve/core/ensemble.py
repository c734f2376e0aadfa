"""Ensembles: models that are a flow of tensors through other models."""

import asyncio
from collections.abc import Awaitable, Callable

import numpy as np

from graphkiln.errors import ModelError, listing
from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.core.catalog import DEFAULT_SIGNATURE, Catalog, Method, Servable, Step
from graphkiln.serve.core.interface import Interface
from graphkiln.serve.files.completion import stated_specs
from graphkiln.serve.files.config import ENSEMBLE, Config
from graphkiln.serve.files.layout import Source
from graphkiln.signature import Signature, TensorSpec, type_name


def steps_of(config: Config) -> list[Step]:
    return [
        Step(
            step.model_name,
            step.model_version if step.model_version >= 0 else None,
            {**step.input_map},
            {**step.output_map},
        )
        for step in config.ensemble_scheduling.step
    ]


def assemble(serial: int, source: Source, catalog: Catalog) -> Servable:
    """The ensemble that a config describes, checked against its members, which are in `catalog`."""
    config = source.config
    interface = Interface(config, stated_specs(config.input), stated_specs(config.output))
    method = Method(DEFAULT_SIGNATURE, Signature(interface.known_inputs(), interface.known_outputs()))
    stages = _arrange(config.name, steps_of(config), method.signature, catalog)
    return Servable(
        serial,
        config.name,
        source.version,
        ENSEMBLE,
        config.SerializeToString(),
        interface,
        method,
        {method.name: method},
        labels=source.labels,
        stages=stages,
    )


def _arrange(name: str, steps: list[Step], own: Signature, catalog: Catalog) -> list[list[Step]]:
    if not steps:
        raise ModelError("An ensemble needs at least one step.")
    dtypes = {tensor: spec.dtype for tensor, spec in own.inputs.items()}
    stages = []
    while steps:
        stage = [step for step in steps if dtypes.keys() >= set(step.inputs.values())]
        if not stage:
            lacking = sorted(set(steps[0].inputs.values()) - dtypes.keys())
            raise ModelError(f"The step {steps[0].model!r} takes {listing(lacking)}, which nothing before it gives.")
        for step in stage:
            _refuse_cycle(name, step, catalog)
            _connect(step, catalog.find(step.model, step.version).interface.signature, dtypes)
        stages.append(stage)
        steps = [step for step in steps if step not in stage]
    for tensor, spec in own.outputs.items():
        if tensor not in dtypes or dtypes[tensor] != spec.dtype:
            raise ModelError(f"No step gives the output {tensor!r} as {type_name(spec.dtype)}.")
    return stages


def _refuse_cycle(name: str, step: Step, catalog: Catalog) -> None:
    if step.model == name:
        raise ModelError("The ensemble is among its own members.")
    for inner in catalog.find(step.model, step.version).members:
        _refuse_cycle(name, inner, catalog)


def _connect(step: Step, member: Signature, dtypes: dict[str, np.dtype]) -> None:
    if step.inputs.keys() != member.inputs.keys():
        mapped, taken = listing(sorted(step.inputs)), listing(member.inputs)
        raise ModelError(f"The input_map of {step.model!r} has the keys {mapped}, but that model takes {taken}.")
    for key, tensor in step.inputs.items():
        if dtypes[tensor] != member.inputs[key].dtype:
            wanted = f"{step.model!r} takes {type_name(member.inputs[key].dtype)} as {key!r}"
            raise ModelError(f"{tensor!r} has type {type_name(dtypes[tensor])}, but {wanted}.")
    for key, tensor in step.outputs.items():
        if key not in member.outputs:
            raise ModelError(f"The output_map of {step.model!r} has {key!r}, but it gives {listing(member.outputs)}.")
        if tensor in dtypes:
            raise ModelError(f"The ensemble's tensor {tensor!r} is given twice.")
        dtypes[tensor] = member.outputs[key].dtype


async def run_ensemble(
    ensemble: Servable,
    inputs: Arrays,
    find: Callable[[str, int | None], Servable],
    run: Callable[[Servable, Arrays], Awaitable[Arrays]],
) -> Arrays:
    async def run_step(step: Step) -> None:
        member = find(step.model, step.version)
        specs = member.interface.signature.inputs
        given = {key: _fit_batch_axis(tensors[tensor], specs.get(key)) for key, tensor in step.inputs.items()}
        outputs = await run(member, member.interface.to_model(given))
        if lost := step.outputs.keys() - outputs.keys():
            raise ModelError(f"Model {step.model!r} no longer gives {listing(lost)}, which {ensemble.name!r} needs.")
        tensors.update({tensor: member.interface.to_client(key, outputs[key]) for key, tensor in step.outputs.items()})

    tensors = dict(inputs)
    for stage in ensemble.stages:
        await asyncio.gather(*map(run_step, stage))
    return {name: _fit_batch_axis(tensors[name], spec) for name, spec in ensemble.main_method.signature.outputs.items()}


def _fit_batch_axis(array: np.ndarray, spec: TensorSpec | None) -> np.ndarray:
    """A batch of one passes between a model that batches and one that does not."""
    if spec is None or spec.admits(array.shape):
        return array
    if spec.admits((1, *array.shape)):
        return array[np.newaxis]
    return array[0, ...] if array.shape[:1] == (1,) and spec.admits(array.shape[1:]) else array
