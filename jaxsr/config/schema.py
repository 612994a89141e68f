"""The fields of a training config, with their defaults and roles. See `docs/training.md`."""

import enum
import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
)

from jaxsr import weights
from jaxsr._utils.schema import Schema
from jaxsr.config.image_sources import ImageSourcesField


class Role(enum.Enum):
    """A property of a config field, which is declared in the field's `Annotated` type.

    A field without roles is parsed as YAML on the command line, must be equal on all hosts, and
    cannot change when a run is resumed.

    Attributes:
        RESUMABLE: the value may change when a run is resumed.
        FINGERPRINTED: the value may change when a run is resumed, if the images that it refers to
            have the same content.
        HOST_LOCAL: the value may differ between the hosts of a job.
        PATH: the command line passes the value as a string. YAML would parse numbers, dates and
            comments in it.
    """

    RESUMABLE = enum.auto()
    FINGERPRINTED = enum.auto()
    HOST_LOCAL = enum.auto()
    PATH = enum.auto()


def _convert_int_to_string(value: Any) -> Any:
    """Reverses YAML's parsing of a directory name such as `2024`."""
    if type(value) is int:
        return str(value)
    return value


def _convert_path_to_string(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _split_at_commas(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return value


def _resolve_path(path: Path) -> Path:
    return path.expanduser().resolve()


def _parse_workdir(value: Any) -> Path | str:
    if isinstance(value, str):
        value = value.removeprefix("file://")
        if "://" in value:
            return value.rstrip("/")
    return TypeAdapter(AbsolutePath).validate_python(value)


def _check_step_range(step_range: tuple[int, int]) -> tuple[int, int]:
    first_step, last_step = step_range
    if first_step > last_step:
        raise ValueError("give the first step to trace and then the last, as in [100, 105]")
    return step_range


def expand_loss_term(value: Any) -> Any:
    """Expands a bare weight to `{"weight": value}`. Returns a complete loss term unchanged."""
    if isinstance(value, Mapping | LossTerm):
        return value
    return {"weight": value}


DecayRate = Annotated[float, Field(ge=0, lt=1)]
ResizeFactor = Annotated[float, Field(gt=0, le=1)]
StepRange = Annotated[tuple[PositiveInt, PositiveInt], AfterValidator(_check_step_range)]
AbsolutePath = Annotated[
    Path, BeforeValidator(_convert_int_to_string), AfterValidator(_resolve_path)
]

WeightsSource = Annotated[str | None, BeforeValidator(_convert_path_to_string)]
"""A file, a run directory, a URL or the name of a published model."""

Workdir = Annotated[Path | str, PlainValidator(_parse_workdir)]
"""A local `Path`, or the URL of a bucket as a string."""


class ModelConfig(Schema):
    """The name of a registered network. Extra fields are its `preset` and its arguments."""

    model_config = ConfigDict(extra="allow")

    name: str = "EDSR"


class FinetuneConfig(Schema):
    """The initial weights of a run, and the parameters to freeze.

    Attributes:
        source: any source that `jaxsr.load` accepts.
        options: keyword arguments of `jaxsr.load`, such as `entry` or `residual_scale`.
        freeze: paths of layers or parameters, in which `*` is a wildcard.
    """

    source: Annotated[WeightsSource, Role.HOST_LOCAL, Role.PATH] = None
    options: dict[str, Any] = Field(default_factory=dict)
    freeze: Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)] = ()

    def load(self) -> Any:
        """Loads the model at `source`. Returns None if `source` is not set."""
        if self.source is None:
            return None
        return weights.load(self.source, **self.options)


_TrainingImages = Annotated[
    ImageSourcesField | None, Role.FINGERPRINTED, Role.HOST_LOCAL, Role.PATH
]
_ValidationImages = Annotated[ImageSourcesField | None, Role.RESUMABLE, Role.HOST_LOCAL, Role.PATH]


class DataConfig(Schema):
    """The training and validation images, and how patches are sampled. See `docs/data.md`."""

    train: _TrainingImages = None
    train_lr: _TrainingImages = None
    val: _ValidationImages = None
    val_lr: _ValidationImages = None
    root: Annotated[AbsolutePath | None, Role.RESUMABLE, Role.HOST_LOCAL, Role.PATH] = None
    cache: Annotated[AbsolutePath | None, Role.RESUMABLE, Role.HOST_LOCAL, Role.PATH] = None
    tfds_dir: Annotated[str | None, Role.RESUMABLE, Role.HOST_LOCAL, Role.PATH] = None
    check_pairs: Annotated[bool, Role.RESUMABLE] = True
    batch_size: PositiveInt = 16
    patch_size: PositiveInt = 192
    flip: bool = True
    rotate: bool = True
    shuffle_channels: bool = False
    rescale: tuple[ResizeFactor, ...] = ()


class DegradationConfig(Schema):
    """The name of a registered degradation. Extra fields are its arguments."""

    model_config = ConfigDict(extra="allow")

    name: str = "Bicubic"


class LossTerm(Schema):
    """The weight of a loss, and whether its target is sharpened. Extra fields are its arguments."""

    model_config = ConfigDict(extra="allow")

    weight: NonNegativeFloat = 1.0
    sharpen: bool = False


LossTermField = Annotated[LossTerm, BeforeValidator(expand_loss_term)]


class DiscriminatorConfig(Schema):
    """The name of a registered discriminator. Extra fields are its arguments.

    Attributes:
        source: the initial weights. None initializes them randomly.
        learning_rate: the peak learning rate. None selects the generator's.
    """

    model_config = ConfigDict(extra="allow")

    name: str = "UNetDiscriminator"
    source: Annotated[WeightsSource, Role.HOST_LOCAL, Role.PATH] = None
    learning_rate: PositiveFloat | None = None


class OptimizerConfig(Schema):
    """The optimizer. `learning_rate` is the peak of the schedule."""

    name: Literal["adam", "muon", "sgd"] = "adam"
    learning_rate: PositiveFloat = 1e-4
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = None


class ScheduleConfig(Schema):
    """The learning rate schedule: the product of a linear warmup, halvings and cosine decays."""

    warmup_steps: NonNegativeInt = 0
    halve_at: tuple[PositiveInt, ...] = ()
    cosine_cycles: NonNegativeInt = 0
    final_learning_rate: NonNegativeFloat = 0.0


class StopConfig(Schema):
    """The thresholds at which a diverging run stops.

    Attributes:
        non_finite_steps: the number of consecutive steps with a non-finite loss or gradient.
        exploded_steps: the number of consecutive steps with an exploded loss.
        explosion_factor: a loss has exploded above this multiple of its lowest running mean.
    """

    non_finite_steps: Annotated[PositiveInt, Role.RESUMABLE] = 20
    exploded_steps: Annotated[PositiveInt, Role.RESUMABLE] = 200
    explosion_factor: Annotated[float, Field(gt=1), Role.RESUMABLE] = 10.0


class Config(Schema):
    """All settings of a training run. `docs/training.md` describes each field."""

    model: ModelConfig = ModelConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    data: DataConfig = DataConfig()
    degradation: DegradationConfig = DegradationConfig()
    loss: dict[str, LossTermField] = Field({"l1": LossTerm()})
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    steps: Annotated[PositiveInt, Role.RESUMABLE] = 300_000
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    ema: DecayRate = 0.999
    precision: Literal["float32", "bfloat16"] = "float32"
    remat: Annotated[bool, Role.RESUMABLE] = False
    micro_batches: Annotated[PositiveInt | None, Role.RESUMABLE] = None
    log_every: Annotated[PositiveInt, Role.RESUMABLE] = 100
    val_every: Annotated[PositiveInt, Role.RESUMABLE] = 5000
    save_every: Annotated[PositiveInt, Role.RESUMABLE] = 5000
    stop: StopConfig = StopConfig()
    profile: Annotated[StepRange | None, Role.RESUMABLE] = None
    wandb: Annotated[str | None, Role.RESUMABLE, Role.PATH] = None
    workdir: Annotated[Workdir | None, Role.RESUMABLE, Role.HOST_LOCAL, Role.PATH] = None


def find_fields_with_role(role: Role, schema: type[Schema] = Config) -> set[str]:
    """Finds the fields of `schema` and of its nested groups that have `role`.

    Args:
        role: the role to search for.
        schema: the config class to search in.

    Returns:
        The dotted names of the fields.

    >>> sorted(find_fields_with_role(Role.FINGERPRINTED))
    ['data.train', 'data.train_lr']
    """
    dotted_names = set()
    for name, field in schema.model_fields.items():
        if role in field.metadata:
            dotted_names.add(name)
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Schema):
            for nested_name in find_fields_with_role(role, field.annotation):
                dotted_names.add(f"{name}.{nested_name}")
    return dotted_names


def list_changed_settings(
    old: dict[str, Any], new: dict[str, Any], ignore: Collection[str] = ()
) -> list[str]:
    """Describes the differences between two configs.

    Args:
        old: nested settings, as `Config.model_dump` returns them.
        new: the settings to compare with `old`.
        ignore: the dotted names of fields that are not compared.

    Returns:
        A string for each field that differs, such as "seed (0 -> 1)".
    """
    old_values = _flatten_settings(old)
    new_values = _flatten_settings(new)
    changes = []
    for name in old_values | new_values:
        old_value = old_values.get(name)
        new_value = new_values.get(name)
        if name not in ignore and old_value != new_value:
            changes.append(f"{name} ({old_value} -> {new_value})")
    return changes


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested `settings` by their dotted names."""
    flat_settings: dict[str, Any] = {}
    for name, value in settings.items():
        if type(value) is dict:
            flat_settings |= _flatten_settings(value, f"{prefix}{name}.")
        else:
            flat_settings[prefix + name] = value
    return flat_settings
