"""The tool formats, by the names that `--tool-call-parser` takes here and in vLLM."""

from onward.text.answer.json_calls import Hermes, Llama3
from onward.text.answer.tool_format import ToolFormat
from onward.text.answer.xml_calls import QwenXml

TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "qwen3_xml": QwenXml(),
    "qwen3_coder": QwenXml(),
    "llama3_json": Llama3(),
}
