"""Command-line flags generated from settings classes."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Group, Parameter

from skerry.config.settings import Settings

Command = Callable[..., Any]

# Headings in --help, by the name of the settings class.
_GROUP_TITLES = {
    "TaskSettings": "Problem",
    "DistributionSettings": "Probabilities",
    "ReaderOptions": "Reading",
    "GridReaderOptions": "GridReading",
    "SeriesSettings": "Series",
    "NwpSettings": "NWP",
    "ImputationSettings": "Gaps",
    "TabularSettings": "Tables",
    "GridSettings": "Grids",
    "TrainingSettings": "Training",
    "ArchitectureSettings": "Architecture",
    "LanguageModelSettings": "Language",
    "BoostingSettings": "Boosting",
    "CustomModelSettings": "OwnModel",
    "SimulationSettings": "Simulation",
    "DisclosureSettings": "Disclosure",
    "DeploymentSettings": "Deployment",
}


def add_setting_options(
    settings_class: type[Settings], omit: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag for each field of `settings_class` not in `omit`.

    The command's `**settings` receives only the flags that were passed, unvalidated, so that
    `settings_class.of` reports the same error for a flag as for a key in job.toml.
    """

    def decorate_command(command: Command) -> Command:
        declared = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        excluded = {*omit, *(parameter.name for parameter in declared)}
        visible = [
            name
            for name in _get_declaring_classes(settings_class)
            if settings_class.model_fields[name].repr
        ]
        flags = [
            _build_option_parameter(settings_class, name)
            for name in visible
            if name not in excluded
        ]

        @wraps(command)
        def run_command(*args: Any, **kwargs: Any) -> Any:
            for name in kwargs.keys() - excluded:
                types = list(_iter_annotation_types(settings_class.model_fields[name].annotation))
                # Strings are split later, against the data's columns: a name may contain a comma.
                if isinstance(kwargs[name], list) and str not in types:
                    kwargs[name] = [part for item in kwargs[name] for part in item.split(",")]
            return command(*args, **kwargs)

        run_command.__signature__ = inspect.Signature([*declared, *flags])  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in declared + flags
        }
        return run_command

    return decorate_command


def _list_settings_classes(settings_class: type[Settings]) -> list[type]:
    return [base for base in reversed(settings_class.__mro__) if issubclass(base, Settings)]


def _get_declaring_classes(settings_class: type[Settings]) -> dict[str, type]:
    """Return the class that declares each field of `settings_class`."""
    return {
        name: base
        for base in _list_settings_classes(settings_class)
        for name in inspect.get_annotations(base)
        if name in settings_class.model_fields
    }


def _iter_annotation_types(annotation: Any) -> Iterator[Any]:
    """Yield every type nested in `annotation`. A Literal is yielded whole."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    yield annotation if origin in (None, Literal) else origin
    if origin is not Literal:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _iter_annotation_types(argument)


def _build_option_parameter(settings_class: type[Settings], name: str) -> inspect.Parameter:
    field, base = settings_class.model_fields[name], _get_declaring_classes(settings_class)[name]
    types = list(_iter_annotation_types(field.annotation))
    flag_type: Any = list[str] if {tuple, list} & set(types) else bool if bool in types else str
    help_text = " ".join((field.description or "").split())
    if choices := [
        str(choice)
        for member in types
        if get_origin(member) is Literal
        for choice in get_args(member)
    ]:
        help_text += f" [{', '.join(choices)}]"
    default = field.default
    if default is not None and default is not False and default != () and not field.default_factory:
        help_text += (
            f" [default: {','.join(map(str, default)) if isinstance(default, tuple) else default}]"
        )
    flag = Parameter(
        help=help_text,
        group=Group(
            _GROUP_TITLES.get(base.__name__, base.__name__),
            sort_key=_list_settings_classes(settings_class).index(base),
        ),
        negative=None if flag_type is bool else (),
        negative_none=(),
        show_default=False,
        json_list=False,
        metavar="",
    )
    annotation = Annotated[flag_type | None, flag]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
