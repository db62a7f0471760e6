"""The Griffe extension of the API reference. Griffe reads the package without importing it."""

import ast
import logging
from typing import Any

import griffe


class _RaisingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


# Zensical's strict mode ignores Griffe's warnings, such as an unknown name under `Args:`.
logging.getLogger("mkdocs.plugins.griffe").handlers = [_RaisingHandler(logging.WARNING)]


class PublicAPI(griffe.Extension):
    """Exports the public names, and adds base classes and inherited parameters to docstrings."""

    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **_: Any) -> None:
        # The package computes its `__all__` at run time, from those of its layers.
        for layer_name in ast.literal_eval(str(pkg["_LAYERS"].value)):
            layer = pkg[layer_name]
            loader.expand_exports(layer)
            for name in layer.exports:
                pkg.set_member(name, griffe.Alias(name, f"{layer.path}.{name}"))
            pkg.exports = [*(pkg.exports or ()), *layer.exports]

        for name in pkg.exports:
            _expand_signatures(pkg[name].final_target)

        classes = [pkg[name].final_target for name in pkg.exports if pkg[name].is_class]
        own_parameters = {cls.path: _get_documented_parameters(cls) for cls in classes}
        for cls in classes:
            bases = [base for base in cls.mro() if base.path in own_parameters]
            if bases:
                link = f"Base class: [`{bases[0].name}`][{pkg.name}.{bases[0].name}]"
                cls.docstring.parsed.insert(0, griffe.DocstringSectionText(link))
                _add_inherited_parameters(cls, bases, own_parameters)


def _expand_signatures(subject: griffe.Object) -> None:
    """Expand private names in the signature of a function, or in those of a class's methods."""
    if subject.is_class:
        for member in subject.all_members.values():
            if member.is_function:
                _expand_signatures(member.final_target if member.is_alias else member)
    elif subject.is_function:
        for parameter in subject.parameters:
            parameter.annotation = _expand_private_names(parameter.annotation, subject.package)
            parameter.default = _expand_private_names(parameter.default, subject.package)
        subject.returns = _expand_private_names(subject.returns, subject.package)


def _expand_private_names(expression: Any, package: griffe.Module) -> Any:
    """Return `expression` with the definitions of the package's type aliases and constants."""
    if isinstance(expression, griffe.ExprBinOp):
        left = _expand_private_names(expression.left, package)
        right = _expand_private_names(expression.right, package)
        return griffe.ExprBinOp(left, expression.operator, right)
    if isinstance(expression, griffe.ExprName):
        package_name, _, path = expression.canonical_path.partition(".")
        # The path of a type parameter, such as `Input`, ends in a bracket.
        if package_name == package.name and not path.endswith("]"):
            definition = package[path]
            if definition.is_attribute or definition.is_type_alias:
                return _expand_private_names(definition.value, package)
    return expression


def _get_documented_parameters(cls: griffe.Class) -> list[griffe.DocstringParameter]:
    return [
        parameter
        for section in cls.docstring.parsed
        if isinstance(section, griffe.DocstringSectionParameters)
        for parameter in section.value
    ]


def _add_inherited_parameters(
    cls: griffe.Class,
    bases: list[griffe.Class],
    own_parameters: dict[str, list[griffe.DocstringParameter]],
) -> None:
    """Add a section for each of `bases` that receives the `**kwargs` of `cls`."""
    listed_names = {parameter.name for parameter in cls.parameters} | {"**kwargs"}
    for subclass, base in zip([cls, *bases], bases, strict=False):
        if "kwargs" not in subclass.parameters:
            return
        parameters = [each for each in own_parameters[base.path] if each.name not in listed_names]
        listed_names |= {parameter.name for parameter in parameters}
        if parameters:
            title = f"Parameters inherited from {base.name}:"
            cls.docstring.parsed.append(griffe.DocstringSectionParameters(parameters, title))
