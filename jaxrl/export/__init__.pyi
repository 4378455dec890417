from .dense import DenseController as DenseController
from .layers import as_dense as as_dense
from .reading import read_controller as read_controller
from .writing import write_controller as write_controller
