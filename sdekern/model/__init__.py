"""A network with its process, and the code that evaluates it."""

from .clipping import DynamicThreshold, clip_x0
from .conditions import Condition, copy_leaves, select_samples
from .layout import Batch, Layout, flatten_batch, unflatten_batch
from .model import Model, check_model
from .modules import Variables
from .network import BoundNetwork, Outputs, validate_guidance_weight
