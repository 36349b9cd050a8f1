from . import compat
from .serialization import dumps, load, loads, save
from .tensor.carriers import named, names_of, unnamed
from .tensor.describe import describe
from .tensor.named_tensor import NamedTensor
