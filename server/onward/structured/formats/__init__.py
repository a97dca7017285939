"""The formats of tool calls. A chat template gets the first that it is seen to write."""

from onward.structured.formats.json_calls import Hermes, Llama3
from onward.structured.formats.xml_calls import QwenXml
from onward.structured.tool_format import ToolFormat

TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "llama3_json": Llama3(),
    "qwen3_xml": QwenXml(),
    "qwen3_coder": QwenXml(),
}
"""By the names that `--tool-call-parser` takes, here and in vLLM."""
