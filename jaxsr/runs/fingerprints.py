"""Fingerprints of what a config cannot describe: images, Python objects and registered code.

They distinguish a repeated call, which resumes, from a new experiment in the same run directory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxsr._utils.errors import UserError
from jaxsr._utils.schema import Schema
from jaxsr._utils.types import PyTree
from jaxsr.config.schema import Config, Role, find_fields_with_role, list_changed_settings
from jaxsr.data.examples import Example, compute_dataset_digest
from jaxsr.data.patches import PatchBatches
from jaxsr.distributed import collectives
from jaxsr.models import Model, apply_model, get_image_channels
from jaxsr.runs.user_code import LossTermFunction, list_changed_components, summarize_user_code

Fingerprints = dict[str, Any]
"""JSON: an `ImageSelection` under `IMAGES_KEY`, a list of floats for each Python object and, if the
run has a user's registered components, such a list for each of them under `_USER_CODE_KEY`."""

IMAGES_KEY = "training images"

_USER_CODE_KEY = "user code"
_PYTHON_OBJECT_KEYS = ("model", "optimizer")
# Run formats 1 and 2 summarize the first patches, under this key if they came from Python.
_PYTHON_DATA_KEY = "data"
_FORMAT_2_PATCH_COUNT = 16
_GOLDEN_RATIO_CONJUGATE = 0.618034


class ImageSelection(Schema):
    """The record of a run's training images, which its checkpoints store.

    Attributes:
        digest: the hash of every selected image, in order.
        held_out: the digests of the images that were excluded for validation.
        is_unfiltered: the run began under run format 1 or 2 and trains on every file, including
            validation images and versions such as `a_LR.png`.
    """

    digest: str
    held_out: tuple[str, ...] = ()
    is_unfiltered: bool = False


class ImageSelector(Protocol):
    """The part of `jaxsr.training`'s `TrainingSet` that fingerprints depend on."""

    @property
    def examples(self) -> Sequence[Example]:
        """The usable training examples, including those that are also validation images."""

    def create_selection(self) -> ImageSelection:
        """Selects the examples of a new run. Raises a `UserError` if there are none."""

    def repeat_selection(self, saved: ImageSelection) -> ImageSelection:
        """Applies the rule of `saved` to the current files."""

    def select_without_validation(self) -> ImageSelection:
        """Selects the examples that contain no validation image. There may be none."""

    def select_unfiltered(self) -> ImageSelection:
        """Selects every usable file, as run formats 1 and 2 did."""

    def build_patch_batches(self, selection: ImageSelection) -> PatchBatches:
        """Returns the batches of the examples in `selection`."""


class FingerprintComparison(NamedTuple):
    """The result of `RunIdentity.compare`.

    Attributes:
        fingerprints: the fingerprints that the run stores from now on.
        changes: a phrase for each difference, such as "the training images".
        images_match: whether the images were compared by content, and are equal.
    """

    fingerprints: Fingerprints
    changes: list[str]
    images_match: bool


class RunIdentity:
    """Computes and compares the fingerprints of one call to `train`.

    Args:
        config: the run's config.
        model: the model that was passed from Python, or None.
        optimizer: the optimizer that was passed from Python, or None.
        network: the module that will be trained.
        training_set: the images of `config.data.train`.
        compute_loss_term: evaluates a term of `config.loss`. None omits the fingerprints of the
            user's registered code.
    """

    def __init__(
        self,
        config: Config,
        model: Model | None,
        optimizer: optax.GradientTransformation | None,
        network: Model,
        training_set: ImageSelector,
        compute_loss_term: LossTermFunction | None = None,
    ) -> None:
        self._config = config
        self._training_set = training_set
        self._summaries: Fingerprints = {}
        if model is not None:
            self._summaries["model"] = _summarize_model(model, config.data.patch_size)
        if optimizer is not None:
            self._summaries["optimizer"] = _summarize_optimizer(optimizer, network)
        if compute_loss_term is not None:
            code_summaries = summarize_user_code(config, network, compute_loss_term)
            if code_summaries:
                self._summaries[_USER_CODE_KEY] = code_summaries

    def compare(self, saved: Fingerprints | None) -> FingerprintComparison:
        """Compares this call with the fingerprints of an existing run.

        Args:
            saved: fingerprints of any run format, or None for a new run.

        Returns:
            The differences, and the fingerprints in the current format.
        """
        if saved is None:
            fingerprints = self._build_fingerprints(self._training_set.create_selection())
            return FingerprintComparison(fingerprints, changes=[], images_match=False)

        images_match: bool | None
        if isinstance(saved.get(IMAGES_KEY), dict):
            saved_selection = ImageSelection(**saved[IMAGES_KEY])
            selection = self._training_set.repeat_selection(saved_selection)
            images_match = selection.digest == saved_selection.digest
        else:
            selection = self._migrate_selection()
            images_match = self._compare_first_patches(saved, selection)

        changed_keys = _list_changed_objects(saved, self._summaries)
        changes = [f"the {key} given from Python" for key in changed_keys]
        changes += _list_changed_user_code(saved, self._summaries)
        if images_match is False:
            changes.append(self._describe_images())
        fingerprints = self._build_fingerprints(selection)
        return FingerprintComparison(fingerprints, changes, bool(images_match))

    def check_hosts_agree(self) -> None:
        """Raises a `UserError` if the processes have different settings, objects or images.

        Every process must call it.
        """
        if jax.process_count() == 1:
            return
        examples = self._training_set.examples
        local_record = {
            "settings": self._config.model_dump(mode="json") | {IMAGES_KEY: len(examples)},
            "summaries": self._summaries,
            "digest": compute_dataset_digest(examples),
        }
        primary_record, *other_records = collectives.gather_from_processes(local_record)
        for process_index, record in enumerate(other_records, start=1):
            differences = _list_host_differences(primary_record, record)
            if differences:
                raise UserError(
                    f"Host {process_index} differs from host 0 in {', '.join(differences)}. "
                    "Give all the same command and data, or give --hosts 1 for separate runs."
                )

    def _build_fingerprints(self, selection: ImageSelection) -> Fingerprints:
        return self._summaries | {IMAGES_KEY: selection.model_dump()}

    def _migrate_selection(self) -> ImageSelection:
        """Returns the images of a run of format 1 or 2, which excluded none for validation."""
        unfiltered_selection = self._training_set.select_unfiltered()
        selection = self._training_set.select_without_validation()
        if selection.digest == unfiltered_selection.digest:
            return selection
        return unfiltered_selection

    def _compare_first_patches(self, saved: Fingerprints, selection: ImageSelection) -> bool | None:
        """Returns whether the first patches match, or None if `saved` has no summary of them.

        Format 1 identifies image files only by their path.
        """
        batches = self._training_set.build_patch_batches(selection)
        if _PYTHON_DATA_KEY in saved:
            return _are_summaries_close(saved[_PYTHON_DATA_KEY], _summarize_arrays(batches[0]))
        if IMAGES_KEY in saved:
            patch_count = min(batches.batch_size, _FORMAT_2_PATCH_COUNT)
            patches = batches.read_rows(0, range(patch_count))
            return _are_summaries_close(saved[IMAGES_KEY], _summarize_arrays(patches))
        return None

    def _describe_images(self) -> str:
        sources = self._config.data.train
        if sources and not all(isinstance(entry, str) for entry in sources.entries):
            return "the data given from Python"
        return "the training images"


def _list_host_differences(primary_record: dict[str, Any], record: dict[str, Any]) -> list[str]:
    """Compares two of the records that `RunIdentity.check_hosts_agree` gathers."""
    host_local_fields = find_fields_with_role(Role.HOST_LOCAL)
    differences = list_changed_settings(
        primary_record["settings"], record["settings"], ignore=host_local_fields
    )
    for key in _list_changed_objects(primary_record["summaries"], record["summaries"]):
        differences.append(f"the {key}")
    differences += _list_changed_user_code(primary_record["summaries"], record["summaries"])
    if record["digest"] != primary_record["digest"]:
        differences.append("the training images")
    return differences


def _list_changed_objects(old: Fingerprints, new: Fingerprints) -> list[str]:
    """Returns the keys of the Python objects that were added, removed or changed."""
    changed_keys = []
    for key in _PYTHON_OBJECT_KEYS:
        if not _are_summaries_close(old.get(key, []), new.get(key, [])):
            changed_keys.append(key)
    return changed_keys


def _list_changed_user_code(old: Fingerprints, new: Fingerprints) -> list[str]:
    return list_changed_components(old.get(_USER_CODE_KEY, {}), new.get(_USER_CODE_KEY, {}))


def _are_summaries_close(old: list[float], new: list[float]) -> bool:
    """Returns whether two summaries are equal up to the rounding of different machines."""
    return len(old) == len(new) and np.allclose(old, new, rtol=1e-4, atol=0)


def _summarize_model(model: Model, patch_size: int) -> list[float]:
    """Summarizes the parameters of `model`, and its output for a fixed input."""
    lr_size = patch_size // model.scale
    lr = jnp.asarray(_build_pattern((1, lr_size, lr_size, get_image_channels(model))))
    eval_model = nnx.clone(model)
    assert isinstance(eval_model, nnx.Module)
    eval_model.eval()
    with jax.default_matmul_precision("highest"):
        sr = nnx.jit(apply_model)(eval_model, lr)
    return _summarize_arrays((nnx.state(eval_model, nnx.Param), sr))


def _summarize_optimizer(optimizer: optax.GradientTransformation, network: Model) -> list[float]:
    """Summarizes two updates of `optimizer`, with gradients derived from the parameters."""

    def compute_two_updates(params: optax.Params) -> Any:
        first_updates, state = optimizer.update(params, optimizer.init(params), params)
        second_gradients = jax.tree.map(jnp.cos, params)
        second_updates, state = optimizer.update(second_gradients, state, params)
        return first_updates, second_updates, state

    return _summarize_arrays(jax.jit(compute_two_updates)(nnx.state(network, nnx.Param)))


def _summarize_arrays(tree: PyTree) -> list[float]:
    """Returns each array's size, and a position-weighted sum of its absolute values."""
    summary = []
    for leaf in jax.tree.leaves(tree):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            continue
        magnitudes = np.abs(np.nan_to_num(np.asarray(leaf, np.float64)))
        weighted_sum = np.vdot(magnitudes, _build_pattern(magnitudes.shape))
        summary += [float(magnitudes.size), float(weighted_sum)]
    return summary


def _build_pattern(shape: tuple[int, ...]) -> np.ndarray:
    """Returns a float32 array of `shape` that holds a low-discrepancy sequence in [0.1, 1)."""
    fractions = np.arange(np.prod(shape)) * _GOLDEN_RATIO_CONJUGATE % 1
    return (fractions * 0.9 + 0.1).astype(np.float32).reshape(shape)
