"""A multipart form's fields."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, create_form_parser

from onward.endpoints.schema import Json
from onward.errors import RequestError

FORM = "multipart/form-data"
MAX_FIELDS = 64


def parse_form(content_type: str, content: bytes) -> Json:
    """Files become bytes, and other fields text. A list may have one item."""
    fields: Json = {}
    ends: list[bool] = []

    def add(spelling: bytes | None, value: str | bytes) -> None:
        name = (spelling or b"").decode().removesuffix("[]")[:100]
        if name in fields:
            raise RequestError(f"{name} is given twice, and only one is supported", name)
        if len(fields) == MAX_FIELDS:
            raise RequestError(f"the form has over {MAX_FIELDS} fields")
        fields[name] = value

    def on_field(field: Field) -> None:
        add(field.field_name, (field.value or b"").decode())

    def on_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    try:
        headers = {"Content-Type": content_type.encode("latin-1")}
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(content)}
        parser = create_form_parser(headers, on_field, on_file, config=in_memory)
        parser.on_end = lambda: ends.append(True)
        parser.write(content)
    except (FormParserError, ValueError) as error:
        raise RequestError(f"the body is not a valid form: {error!s:.100}") from error
    if not ends:
        raise RequestError("the form lacks its closing boundary")
    return fields
