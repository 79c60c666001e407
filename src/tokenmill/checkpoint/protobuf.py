"""Describes protobuf messages at run time, so that no generated code is needed."""

from google.protobuf.descriptor_pb2 import FieldDescriptorProto


def describe_field(name: str, number: int, type_name: str, **options: str | None) -> FieldDescriptorProto:
    """Describes a field. Scalar types are in lower case, as in a .proto file, and a leading star means repeated."""
    label = "LABEL_REPEATED" if type_name.startswith("*") else "LABEL_OPTIONAL"
    type_name = type_name.removeprefix("*")
    options |= {"type": f"TYPE_{type_name.upper()}"} if type_name.islower() else {"type_name": type_name}
    return FieldDescriptorProto(name=name, number=number, label=label, **options)
