# ruff: noqa: F403
from . import datasets as datasets
from . import examples as examples
from . import formulas as formulas
from .additive import *
from .errors import *
from .imputation import *
from .joint import *
from .parallel import *
from .readers import *
from .report import *
from .trend import *

__version__: str
