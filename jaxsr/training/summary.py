"""The messages at the start of a run, at its end, and after a failure."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from flax import nnx

from jaxsr import models
from jaxsr._utils.errors import UserError
from jaxsr._utils.logging import get_logger
from jaxsr._utils.registry import IMPORTED_FILES
from jaxsr.config.schema import Config
from jaxsr.memory import is_out_of_memory
from jaxsr.runs.checkpoint_writer import BEST_MODEL_FILE
from jaxsr.runs.checkpoints import BestScore
from jaxsr.runs.metric_writer import get_comparison_image_name
from jaxsr.runs.run import Run
from jaxsr.training.divergence import DivergenceError
from jaxsr.weights import RUN_MODEL_FILE

logger = get_logger(__name__)

_OUT_OF_MEMORY_HINT = (
    "A step needs less with remat or micro_batches, and a validation with smaller images."
)


def log_run_start(config: Config, model: models.Generator, start_step: int) -> None:
    """Logs the size of the model, the run directory, and the step of a resumed run."""
    parameter_count = models.count_parameters(model)
    logger.info(f"Model: {config.model.name} x{model.scale}, {parameter_count:,} parameters")
    location = format_run_path(config)
    if start_step > 0:
        location += f", resumed at step {start_step}"
    logger.info(f"Run directory: {location}")


def log_run_end(
    config: Config, model: models.Generator, best: BestScore | None, validation_summary: str
) -> None:
    """Logs the final scores, the paths of the outputs, and how to use the trained model."""
    if best is not None and best.step != config.steps:
        best_path = format_run_path(config, BEST_MODEL_FILE)
        logger.info(f"Best: {best.psnr:.2f} dB at step {best.step}, in {best_path}")
    logger.info(f"Done: {validation_summary}")
    image_path = format_run_path(config, get_comparison_image_name(config.steps))
    logger.info(f"Comparison (bicubic | model | target): {image_path}")
    logger.info(f"Next: {_format_next_command(config, model)}")


@contextlib.contextmanager
def report_checkpoint_on_failure(run: Run) -> Iterator[None]:
    """On any exception, closes `run` and adds the newest checkpoint's location to the message.

    I/O and memory errors become a `UserError`. Other exceptions keep their type and traceback.
    """
    try:
        yield
    except BaseException as error:
        with run.suppress_errors():
            run.close()
        details = _describe_cleanup_errors(run, error) + _describe_checkpoint(run, error)
        if not isinstance(error, Exception):  # Such as Ctrl-C, which has no message of its own.
            logger.info("\n".join(details))
            raise
        if is_out_of_memory(error):
            cause = _get_first_line(error) or type(error).__name__
            message = f"Out of memory: {cause}. {_OUT_OF_MEMORY_HINT}"
            raise UserError(" ".join([message, *details])) from error
        if details and isinstance(error, UserError | OSError):
            message = str(error).rstrip(".") + "."
            raise UserError(" ".join([message, *details])) from error
        for detail in details:
            error.add_note(detail)
        raise


def format_run_path(config: Config, *names: str) -> str:
    """Returns the run directory joined with `names`, relative to the working directory if in it."""
    if not isinstance(config.workdir, Path):
        return "/".join([str(config.workdir), *names])
    path = config.workdir.joinpath(*names)
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def _describe_cleanup_errors(run: Run, error: BaseException) -> list[str]:
    """Returns one sentence for each distinct error that followed `error`."""
    sentences = []
    for cleanup_error in run.suppressed_errors:
        text = _get_first_line(cleanup_error)
        if text not in str(error) and f"{text}." not in sentences:
            sentences.append(f"{text}.")
    return sentences


def _describe_checkpoint(run: Run, error: BaseException) -> list[str]:
    """Returns a sentence that locates the checkpoint to continue from, if there is one."""
    if isinstance(error, DivergenceError):
        checkpoint = run.locate_checkpoint(max_step=run.last_good_step or 0)
        hint = "a run in a new workdir can start from this one as finetune.source"
    else:
        checkpoint = run.locate_checkpoint(max_step=run.saved_step)
        hint = "the same command resumes the run"
    if checkpoint is None:
        return []
    step, location = checkpoint
    return [f"The checkpoint of step {step} is intact in {location} ({hint})."]


def _get_first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _format_next_command(config: Config, model: models.Generator) -> str:
    """Returns a shell command that runs `model`, or Python code if no command can rebuild it."""
    source = format_run_path(config)
    prefix = ""
    if isinstance(config.workdir, str):
        source = RUN_MODEL_FILE
        prefix = f"download {format_run_path(config, source)}, then run "
    if config.model.name not in models.MODELS:
        return (
            f"{prefix}jaxsr.upscale(jaxsr.load({source!r}, model=instance), image)  "
            f"# in Python, where instance is a {type(model).__name__} built as for training"
        )
    if _has_user_layers(model) and not IMPORTED_FILES:
        return (
            f"{prefix}jaxsr.upscale(jaxsr.load({source!r}), image)  "
            "# in Python, after the code that registers this network's classes"
        )
    arguments = ["--model", source]
    for path in IMPORTED_FILES:
        arguments += ["--import", str(path)]
    return f"{prefix}jaxsr upscale photo.jpg -o big.png {shlex.join(arguments)}"


def _has_user_layers(model: models.Generator) -> bool:
    for _, layer in nnx.iter_modules(model):
        if not type(layer).__module__.startswith(("jaxsr.", "flax.")):
            return True
    return False
