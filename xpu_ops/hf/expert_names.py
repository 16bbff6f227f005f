"""What a checkpoint calls each expert's linear layers. transformers' conversions know, so no family is listed here."""

from typing import Any


class ExpertNames:
    """For a model of transformers 5."""

    def __init__(self, model: Any, key_mapping: Any = None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        conversions = get_model_conversion_mapping(model, key_mapping)
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
        self.prefix, self.state = model.base_model_prefix, model.state_dict()

    def in_model(self, name: str) -> str:
        """The tensor of the model that a checkpoint's goes into."""
        return self._renamed(name)[0]

    def is_split(self, name: str) -> bool:
        """Whether transformers cuts or joins this tensor of the model, as it saves it."""
        several = (each for each in self.converters if len(each.source_patterns) + len(each.target_patterns) > 2)
        return any(each.reverse_transform().rename_source_key(name)[1] for each in several)

    def layers_of(self, module: str, key: str) -> tuple[list[str], Any]:
        """The layers whose rows, in turn, are one expert's in the parameter `key`, and the conversion that joins them.

        A family that stores whole stacks has none. Its one layer has the parameter's name.
        """
        for converter in filter(_only_joins, self.converters):
            layers = [pattern.rpartition("*.")[2].partition(".")[0] for pattern in converter.source_patterns]
            expected = [(self.in_model(f"{module}.{key}"), pattern) for pattern in converter.source_patterns]
            if [self._renamed(f"{module}.0.{layer}.weight") for layer in layers] == expected:
                return layers, converter
        return [key], None

    def _renamed(self, name: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(name, self.renamings, self.converters, self.prefix, self.state)


def _only_joins(converter: Any) -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
