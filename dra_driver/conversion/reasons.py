"""Why files cannot be converted."""

from dra_driver.documents.reasons import FileError
from dra_driver.documents.tree import Node
from dra_driver.problems import Reason


class ConversionReason(Reason):
    NOT_FOUND = "DevicePluginConfigNotFound"
    AMBIGUOUS = "DevicePluginConfigAmbiguous"
    INVALID = "DevicePluginConfigInvalid"


def refusal(node: Node, reason: ConversionReason, text: str, remedy: str) -> FileError:
    return FileError(node.source, node.line, reason, f"{node.field} {text}".lstrip(), remedy)
