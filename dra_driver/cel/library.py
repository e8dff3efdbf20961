"""The names that Kubernetes declares for a device selector."""

DEVICE_FIELDS = {
    "driver": "string",
    "attributes": "attributes",
    "capacity": "capacity",
    "allowMultipleAllocations": "bool",
}
# Types, and the namespaces of functions.
GLOBALS = (
    *("bool", "bytes", "double", "int", "uint", "string", "list", "map", "null", "null_type"),
    *("type", "optional_type", "cel", "optional", "sets", "strings", "lists", "math", "format"),
    *("ip", "net", "base64", "google"),
)
# These name a variable, or two, in their first arguments.
MACROS = (
    *("all", "exists", "exists_one", "existsOne", "filter", "map", "bind", "sortBy"),
    *("optMap", "optFlatMap", "transformList", "transformMap", "transformMapEntry"),
)
# Each with the type of its result.
FUNCTIONS = {
    **dict.fromkeys(("has", "matches", "bool", "isQuantity", "isSemver"), "bool"),
    **dict.fromkeys(("isURL", "isIP", "isCIDR"), "bool"),
    **dict.fromkeys(("size", "int", "uint", "double", "sign"), "number"),
    **dict.fromkeys(("bytes", "duration", "timestamp", "type", "dyn", "url", "ip", "cidr"), "dyn"),
    **{name: name for name in ("string", "quantity", "semver")},
}
# Of strings, quantities and versions, which are what a device holds.
METHODS = {
    **dict.fromkeys(("contains", "startsWith", "endsWith", "matches", "includes"), "bool"),
    **dict.fromkeys(("isGreaterThan", "isLessThan", "isInteger"), "bool"),
    **dict.fromkeys(("lowerAscii", "upperAscii", "trim", "replace", "substring"), "string"),
    **dict.fromkeys(("charAt", "find", "format"), "string"),
    **dict.fromkeys(("compareTo", "size", "indexOf", "lastIndexOf", "sign"), "number"),
    **dict.fromkeys(("major", "minor", "patch", "asInteger", "asApproximateFloat"), "number"),
    **dict.fromkeys(("split", "findAll", "reverse", "add", "sub"), "dyn"),
}
