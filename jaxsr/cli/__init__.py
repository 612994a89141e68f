"""The `jaxsr` command. Subcommands import the library as they run, to keep `--help` instant."""

import click

from jaxsr.cli.cache import cache_command
from jaxsr.cli.compile import compile_command
from jaxsr.cli.convert import convert_command
from jaxsr.cli.degrade import degrade_command
from jaxsr.cli.eval import eval_command
from jaxsr.cli.info import info_command
from jaxsr.cli.train import train_command
from jaxsr.cli.upscale import upscale_command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="jax-superres")
def main() -> None:
    """Image super-resolution and restoration in JAX."""


for command in (
    train_command,
    upscale_command,
    eval_command,
    convert_command,
    degrade_command,
    compile_command,
    info_command,
    cache_command,
):
    main.add_command(command)
