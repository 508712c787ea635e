"""A Callback base that both `lightning.pytorch` and `pytorch_lightning` accept."""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback as _Callback

__all__ = ["Callback"]


def _bases() -> tuple[type, ...]:
    try:
        from pytorch_lightning import Callback as Standalone
    except ImportError:
        return (_Callback,)
    return (_Callback,) if issubclass(_Callback, Standalone) else (_Callback, Standalone)


if TYPE_CHECKING:
    Callback = _Callback
else:

    class Callback(*_bases()):
        pass
