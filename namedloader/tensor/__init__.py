"""Names on tensors: NamedTensor, torch's native names, and the containers that hold them."""
