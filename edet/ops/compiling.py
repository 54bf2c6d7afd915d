"""`torch.compile` for the few functions where it pays back, on machines that have a C++ compiler."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class Compilable[Result]:
    """A function of tensors, without gradients. Each caller chooses whether its input is worth compiling for."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function = function
        self._compiled: Callable[..., Result] | None = None

    def __call__(self, *tensors: Tensor) -> Result:
        return self.function(*tensors)

    def compiled(self, *tensors: Tensor) -> Result:
        if self._compiled is None:
            self._compiled = torch.compile(self.function)
        try:
            return self._compiled(*(tensor.detach() for tensor in tensors))
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning("torch.compile failed, so training will be a little slower: %s", str(error).splitlines()[0])
            self._compiled = self.function
            return self.function(*tensors)
