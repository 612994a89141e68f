from .loading import list_built_in_configs as list_built_in_configs
from .loading import load_config as load_config
from .schema import Config as Config
