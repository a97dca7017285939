"""The formats of tool calls. Those of every file here are found."""

from importlib import import_module
from pkgutil import iter_modules

from onward.text.answer.tool_format import ToolFormat

TOOL_FORMATS: dict[str, ToolFormat] = {
    name: kind()
    for file in iter_modules(__path__)
    for kind in vars(import_module(f"{__name__}.{file.name}")).values()
    if isinstance(kind, type) and issubclass(kind, ToolFormat)
    for name in kind.names
}
