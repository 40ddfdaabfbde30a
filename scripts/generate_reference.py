"""Prints docs/reference.md, from the comments in proto/. Run it with `make reference`."""

import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)

PROTO = Path(__file__).resolve().parent.parent / "proto"
PACKAGE = ".sojourn.v1."
FIRST = ["service.proto", "command.proto", "event.proto"]
INTRODUCTION = """\
# RPC reference

<!-- Generated from the comments in proto/ by `make reference`: do not edit. -->

The package is `sojourn.v1`. [Writing a client](clients.md) says how these fit together, and lists
the reasons of errors. A message holds at most one field of each *oneof*. An *optional* field tells
unset from zero.
"""

# Source info names an element by the field numbers and indexes that lead to it.
Location = tuple[int, ...]
Comments = dict[Location, str]
MESSAGES = FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER
ENUMS = FileDescriptorProto.ENUM_TYPE_FIELD_NUMBER
SERVICES = FileDescriptorProto.SERVICE_FIELD_NUMBER
ONEOFS = DescriptorProto.ONEOF_DECL_FIELD_NUMBER
MEMBERS = 2  # a message's fields, an enum's values and a service's methods


def schemas() -> list[FileDescriptorProto]:
    nodes_only = PROTO / "sojourn/v1/node.proto"
    build = ["buf", "build", str(PROTO), "--exclude-imports", f"--exclude-path={nodes_only}", "-o-"]
    files = FileDescriptorSet.FromString(subprocess.check_output(build)).file
    by_name = {Path(file.name).name: file for file in files}
    return [by_name[name] for name in FIRST + sorted(by_name.keys() - FIRST)]


def prose(comment: str) -> str:
    """One line of Markdown. Outside code, a comment's `*` or `<` is only text."""
    line = " ".join(comment.split())
    escaped = re.sub(r"(`[^`]*`)|[*<]", lambda match: match[1] or f"\\{match[0]}", line)
    return escaped.replace("|", r"\|")


def link(type_name: str) -> str:
    if not type_name.startswith(PACKAGE):
        return type_name.removeprefix(".")
    name = type_name.removeprefix(PACKAGE)
    return f"[{name}](#{name.lower()})"


def type_of(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            key, value = (type_of(part, entry) for part in entry.field)
            return f"map of {key} to {value}"
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    name = link(field.type_name) or scalar
    if field.label == field.LABEL_REPEATED:
        return f"repeated {name}"
    return f"optional {name}" if field.proto3_optional else name


def method_rows(service: ServiceDescriptorProto, at: Location, comments: Comments) -> Iterator[str]:
    for index, method in enumerate(service.method):
        request = "stream " * method.client_streaming + link(method.input_type)
        response = "stream " * method.server_streaming + link(method.output_type)
        yield f"`{method.name}` | {request} | {response} | {comments[*at, MEMBERS, index]}"


def field_rows(message: DescriptorProto, at: Location, comments: Comments) -> Iterator[str]:
    opened = set()
    for index, field in enumerate(message.field):
        name = f"`{field.name}`"
        if field.HasField("oneof_index") and not field.proto3_optional:
            oneof = message.oneof_decl[field.oneof_index].name
            if oneof not in opened:
                opened.add(oneof)
                yield f"`{oneof}` | oneof | {comments[*at, ONEOFS, field.oneof_index]}"
            name = f"↳ {name}"
        yield f"{name} | {type_of(field, message)} | {comments[*at, MEMBERS, index]}"


def section(name: str, comment: str, heading: str, rows: Iterable[str]) -> str:
    table = "".join(f"| {row} |\n" for row in rows)
    rule = "|---" * len(heading.split("|")) + "|"
    return f"### {name}\n\n{comment}\n" + (table and f"\n| {heading} |\n{rule}\n{table}")


def sections(file: FileDescriptorProto) -> Iterator[str]:
    locations = file.source_code_info.location
    comments = {tuple(place.path): prose(place.leading_comments) for place in locations}
    yield f"## {Path(file.name).name}\n"
    for index, service in enumerate(file.service):
        at = SERVICES, index
        rows = method_rows(service, at, comments)
        yield section(service.name, comments[at], "RPC | Request | Response | Does", rows)
    for index, message in enumerate(file.message_type):
        at = MESSAGES, index
        rows = field_rows(message, at, comments)
        yield section(message.name, comments[at], "Field | Type | Meaning", rows)
    for index, enum in enumerate(file.enum_type):
        at = ENUMS, index
        rows = (f"`{v.name}` | {comments[*at, MEMBERS, i]}" for i, v in enumerate(enum.value))
        yield section(enum.name, comments[at], "Value | Meaning", rows)


def main() -> None:
    files = schemas()
    names = [Path(file.name).name for file in files]
    contents = ", ".join(f"[{name}](#{name.replace('.', '')})" for name in names)
    parts = [part for file in files for part in sections(file)]
    print(INTRODUCTION, f"Files: {contents}.\n", *parts, sep="\n", end="")


if __name__ == "__main__":
    main()
