"""What front ends know of the models. The core replaces the whole catalog at each change, and never alters one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphkiln.errors import UnsupportedError, listing, suggestion
from graphkiln.serve.core.interface import Interface
from graphkiln.serve.errors import NotFoundError, SignatureError, UnavailableError
from graphkiln.signature import Signature

DEFAULT_SIGNATURE = "serving_default"
PREDICT = "tensorflow/serving/predict"


@dataclass(frozen=True)
class Method:
    """One signature of a model, with the model's own shapes."""

    name: str
    signature: Signature
    kind: str = PREDICT
    input_tensors: Mapping[str, str] = field(default_factory=dict)
    output_tensors: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """A member of an ensemble. The maps lead from the member's tensors to the ensemble's."""

    model: str
    version: int | None
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Servable:
    """A loaded version of a model."""

    serial: int
    """Differs for each load, even of the same version."""
    name: str
    version: int
    platform: str
    config: bytes
    interface: Interface
    main_method: Method
    """The signature that Triton's clients reach, through `interface`."""
    methods: Mapping[str, Method]
    unbuilt: Mapping[str, str] = field(default_factory=dict)
    """Signatures that cannot be run, each with the reason."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    stages: Sequence[Sequence[Step]] = ()
    """Of an ensemble: its steps, in groups that need only the groups before them."""

    def method(self, name: str) -> Method:
        if not name and len(self.methods) == 1 and not self.unbuilt:
            return self.main_method
        name = name or DEFAULT_SIGNATURE
        if name in self.unbuilt:
            raise UnsupportedError(f"The signature {name!r} is not being served. {self.unbuilt[name]}")
        if name not in self.methods:
            raise SignatureError(f"Serving signature key {name!r} not found. The model has {listing(self.methods)}.")
        return self.methods[name]

    @property
    def members(self) -> list[Step]:
        return [step for stage in self.stages for step in stage]


class Status(NamedTuple):
    state: Literal["LOADING", "READY", "UNAVAILABLE"]
    reason: str = ""


UNLOADED = Status("UNAVAILABLE", "unloaded")


@dataclass(frozen=True)
class Entry:
    """A model's name, and all that goes by it."""

    servables: Mapping[int, Servable] = field(default_factory=dict)
    statuses: Mapping[int, Status] = field(default_factory=dict)
    version_labels: Mapping[str, int] = field(default_factory=dict)
    fault: str = ""
    """What is wrong with the model's folder or config, as opposed to one version."""


class Region(NamedTuple):
    """A stretch of a client's shared memory."""

    name: str
    key: str
    offset: int
    byte_size: int


@dataclass(frozen=True)
class Catalog:
    models: Mapping[str, Entry] = field(default_factory=dict)
    ready: bool = False
    regions: Mapping[str, Region] = field(default_factory=dict)

    def entry(self, name: str) -> Entry:
        # Clients match on the opening words of these messages.
        if (entry := self.models.get(name)) is None:
            hint = suggestion(name[:200], self.models)
            raise NotFoundError(f"Request for unknown model: {name!r} is not found.{hint}")
        return entry

    def find(self, name: str, version: int | None = None) -> Servable:
        """A version of a model that is being served: by default the highest."""
        entry = self.entry(name)
        if version is None and entry.servables:
            return entry.servables[max(entry.servables)]
        if version is not None and version in entry.servables:
            return entry.servables[version]
        statuses = [status for number, status in entry.statuses.items() if version in (None, number)]
        if any(status.state == "LOADING" for status in statuses):
            raise UnavailableError(f"Model {name!r} is still being built.")
        lack = "has no available versions" if version is None else f"version {version} is not found"
        reasons = [entry.fault, *(status.reason for status in statuses if status != UNLOADED)]
        raise NotFoundError(f"Request for unknown model: {name!r} {lack}. {next(filter(None, reasons), '')}".strip())

    def is_serving(self, name: str, version: int | None = None) -> bool:
        try:
            return all(self.is_serving(step.model, step.version) for step in self.find(name, version).members)
        except (NotFoundError, UnavailableError):
            return False

    @property
    def servables(self) -> list[Servable]:
        return [servable for entry in self.models.values() for servable in entry.servables.values()]
