"""LeakCallback, for the `transformers` Trainer. Nothing else in gradleak needs that package."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("gradleak.huggingface needs the transformers package: pip install 'transformers[torch]'")

from gradleak.integrations.huggingface.callback import LeakCallback

__all__ = ["LeakCallback"]
