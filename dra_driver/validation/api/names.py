"""The formats of names in Kubernetes."""

from dra_driver.validation.api.rules import Rule, matching

_PART = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_DOTTED = rf"{_PART}(?:\.{_PART})*"
_DRIVER = rf"(?=[^/]{{1,63}}(?:/|\Z))(?i:{_DOTTED})"
_LABEL_VALUE = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"(?:(?=[^/]{{1,253}}/){_DOTTED}/)?{_LABEL_VALUE}"


def object_name(*, required: bool) -> Rule:
    expected = "a name of lower-case letters, digits, dots and hyphens"
    return matching(rf"(?=.{{1,253}}\Z){_DOTTED}", expected, required=required)


def short_name(*, required: bool) -> Rule:
    expected = "a name of up to 63 lower-case letters, digits and hyphens"
    return matching(rf"(?=.{{1,63}}\Z){_PART}", expected, required=required)


driver_name = matching(_DRIVER, "a driver's name, such as gpu.nvidia.com", required=True)
attribute_name = matching(
    rf"{_DRIVER}/[A-Za-z_]\w{{0,31}}",
    "a domain and an attribute, such as gpu.nvidia.com/parentUUID",
)
label_key = matching(_LABEL_KEY, "a key such as gpu.nvidia.com/xid")
label_value = matching(_LABEL_VALUE, "up to 63 letters, digits, dots, hyphens and underscores")
extended_resource = matching(
    rf"(?!requests\.)(?=.*/)(?!.*kubernetes\.io/){_LABEL_KEY}",
    "a name with a domain other than kubernetes.io, such as nvidia.com/gpu",
)
