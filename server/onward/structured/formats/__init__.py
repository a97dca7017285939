"""The formats of tool calls. Those of every file here are found."""

from onward.structured.tool_format import ToolFormat
from onward_protocol.discovery import classes_in

TOOL_FORMATS: dict[str, ToolFormat] = {
    name: kind() for kind in classes_in(__name__, ToolFormat) for name in kind.names
}
