"""Builds the API reference: `python docs/api.py [DIRECTORY]`. A warning is an error."""

import sys
import warnings
from pathlib import Path

import pdoc

# These modules are hidden behind functions of the same names, which their packages' pages show.
SHADOWED = r"!jaxsr\.(ops\.enlarge|ops\.resize)$"

output_directory = Path(sys.argv[1] if sys.argv[1:] else "build/api")
warnings.simplefilter("error", UserWarning)
# Optax defines `OptState` through a name that resolves only inside Optax.
warnings.filterwarnings("ignore", "Error parsing type annotation .*'ArrayTree'")
pdoc.render.configure(docformat="google")
pdoc.pdoc("jaxsr", SHADOWED, output_directory=output_directory)
print(f"Wrote {output_directory / 'index.html'}")
