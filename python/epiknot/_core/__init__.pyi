from . import additive as additive
from . import distributions as distributions
from . import imputation as imputation
from . import joint as joint
from . import selection as selection
from . import trend as trend
