"""Embedding a user's model code in a job. Only the user's own commands may call this module."""

import ast
import inspect
import tokenize
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from skerry.config import Job
from skerry.config.custom_model import REQUIREMENTS_FILENAME
from skerry.config.values import SettingValues
from skerry.errors import SkerryError
from skerry.models.custom import CustomEstimator
from skerry.models.custom.runner import (
    TRUSTED_MODELS,
    close_cached_runners,
    compute_code_digest,
    get_model_runner,
)
from skerry.sandbox import images

_OBJECT_COUNTER = count(1)


def build_model_settings(model: Any) -> SettingValues:
    """Return the `model` and `code` settings for `model`: a name, a class or an instance."""
    if isinstance(model, str | list | tuple):
        return {"model": model, "code": {}}
    try:
        imports: set[str] = set()
        assignment = f"model = {_generate_source(model, imports)}\n"
        code = {"model.py": "".join(sorted(imports)) + "\n" + assignment}
        settings: dict[str, Any] = {"model": "model.py:model", "code": code}
        model = None
    except TypeError:
        name = getattr(model, "__name__", type(model).__name__)
        settings = {"model": f"object:{name}-{next(_OBJECT_COUNTER)}", "code": {}}
    TRUSTED_MODELS[compute_code_digest(Job.of(**settings))] = model
    return settings


def embed_model_code(job: Job) -> Job:
    """Return `job` with its model's source files or image digest instead of a path."""
    scheme, _, archive_path = job.model.partition(":")
    filename, _, attribute = job.model.rpartition(":")
    if filename in job.code or job.image_digest or scheme == "object" or len(job.model_names) > 1:
        return job
    try:
        if scheme == "image":
            return job.replace(
                model=f"image:{images.import_archive(Path(archive_path))}", code={}, sandbox=True
            )
        if not filename.endswith(".py") or not attribute.isidentifier():
            raise SkerryError(f"Name your model as FILE.py:CLASS or image:FILE, not {job.model}.")
        job = job.replace(
            model=f"{Path(filename).name}:{attribute}", code=_collect_source_files(Path(filename))
        )
    except OSError as error:
        raise SkerryError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except (SyntaxError, UnicodeError) as error:
        raise SkerryError(f"Cannot read the model {job.model}: {error}.") from None
    if not job.sandbox:
        TRUSTED_MODELS.setdefault(compute_code_digest(job), None)
    return job


def package_job(job: Job) -> Job:
    """Return `job` with embedded code, and with its model's preferred method if it sets none."""
    if not job.has_custom_code:
        return job
    CustomEstimator.validate_job(job := embed_model_code(job))
    close_cached_runners()  # A new job must not inherit the previous job's sandbox state.
    if "method" in job.model_fields_set:
        return job
    CustomEstimator.validate_job(
        job := job.replace(method=get_model_runner(job).capabilities.methods[0])
    )
    return job


def replace_model_code(job: Job, model: Any) -> Job:
    """Return a saved `job` with `model`, the user's copy of its code, which needs no sandbox."""
    if not job.has_custom_code:
        raise SkerryError(f"This run's model is {job.model}, which is built in. Leave out model.")
    return embed_model_code(job.replace(**build_model_settings(model), sandbox=False))


def _collect_source_files(main_path: Path) -> dict[str, str]:
    """Return `main_path`, its local imports and its requirements by name, without running them."""
    files: dict[str, str] = {}
    pending_paths = [main_path]
    while pending_paths:
        path = pending_paths.pop()
        if (name := path.relative_to(main_path.parent).as_posix()) in files:
            continue
        with tokenize.open(path) as file:
            files[name] = file.read()
        for node in ast.walk(ast.parse(files[name], name)):
            pending_paths += filter(
                Path.is_file, _iter_import_candidates(node, path, main_path.parent)
            )
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("federated"):
                for argument in (
                    keyword.value for keyword in node.keywords if keyword.arg == "requirements"
                ):
                    if not isinstance(argument, ast.Constant) or not isinstance(
                        argument.value, str
                    ):
                        raise SkerryError(f"In {path}, write requirements as a literal string.")
                    files[REQUIREMENTS_FILENAME] = (path.parent / argument.value).read_text(
                        "utf-8-sig"
                    )
    return files


def _iter_import_candidates(node: ast.AST, path: Path, root: Path) -> Iterator[Path]:
    """Yield the paths under `root` that `node` could import from the file at `path`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            module_path = path.joinpath(*[".."] * level).resolve() if level else root.resolve()
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                if (module_path := module_path / part).is_relative_to(root.resolve()):
                    candidate = root / module_path.relative_to(root.resolve())
                    yield from (candidate.with_suffix(".py"), candidate / "__init__.py")


def _generate_source(value: Any, imports: set[str]) -> str:
    """Return an expression that rebuilds `value`, and add the statements it needs to `imports`.

    Raise TypeError unless `value` consists of literals, NumPy functions such as `log1p`, and
    scikit-learn or XGBoost estimators.
    """
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    if type(value) is float:
        return f"float({str(value)!r})"
    if type(value) in (list, tuple):
        items = "".join(f"{_generate_source(item, imports)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if type(value) is dict:
        return f"dict({_generate_source(list(value.items()), imports)})"
    if isinstance(value, np.ufunc) and value == getattr(np, value.__name__, None):
        imports.add("import numpy\n")
        return f"numpy.{value.__name__}"
    estimator_class = type(value)
    is_supported = estimator_class.__module__.partition(".")[0] in ("sklearn", "xgboost")
    if not is_supported or not hasattr(value, "get_params") or hasattr(value, "__skerry__"):
        raise TypeError
    imports.add(f"from {estimator_class.__module__} import {estimator_class.__name__}\n")
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(estimator_class).parameters.items()
    }
    parameters = {k: v for k, v in value.get_params(deep=False).items() if v is not defaults.get(k)}
    arguments = (f"{name}={_generate_source(item, imports)}" for name, item in parameters.items())
    source = f"{estimator_class.__name__}({', '.join(arguments)})"
    # A later step selects by name only if this one outputs a frame.
    if container := getattr(value, "_sklearn_output_config", {}).get("transform"):
        source += f".set_output(transform={container!r})"
    return source
