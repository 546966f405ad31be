"""The names that reading and writing a model of any family share."""

from fnets.models._pretrained.parts import ACTIVATIONS

WORDS = "encoder.words.w"
POSITIONS = "encoder.positions.w"
SECOND_TEXT = "encoder.second_text.w"
TABLES = (WORDS, POSITIONS, "encoder.distances.w")
"""The parameters that are stored as they are. PyTorch keeps every other matrix as [out, in]."""

TORCH_PARAMETERS = {"w": "weight", "b": "bias"}
"""For each parameter of a layer, what PyTorch calls it."""

SEVERAL_LABELS = "multi_label_classification"

NAME_OF_ACTIVATION = {name: name for name in ACTIVATIONS} | {"gelu_tanh": "gelu_pytorch_tanh"}
"""For each activation of an `Encoder`, what Transformers calls it."""

ACTIVATION_BY_NAME = {name: name for name in ACTIVATIONS}
ACTIVATION_BY_NAME |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}

TORCH_CLASSES = {
    None: "torch.nn.modules.linear.Identity",
    "gelu": "torch.nn.modules.activation.GELU",
    "relu": "torch.nn.modules.activation.ReLU",
    "sigmoid": "torch.nn.modules.activation.Sigmoid",
    "silu": "torch.nn.modules.activation.SiLU",
    "softmax": "torch.nn.modules.activation.Softmax",
    "tanh": "torch.nn.modules.activation.Tanh",
}
"""For an activation, or for none, what Sentence Transformers calls it."""
