"""Handlers for the calls in docs/sandbox.md, for a Python model."""

import io
import random
import sys
from importlib import util
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from skerry.errors import SkerryError
from skerry.guest.adapter_selection import create_adapter
from skerry.guest.adapters import ModelAdapter, to_numpy_array
from skerry.guest.exchange import ModelCall
from skerry.storage.serialization import Arrays

WorkerResponse = tuple[Any, Arrays]


class ModelWorker:
    def __init__(self, model: Any = None) -> None:
        """Wrap `model`. If it is None, the `load` call imports one."""
        self._model, self._examples = model, dict[str, Arrays]()

    def handle_request(self, call: ModelCall, arrays: Arrays) -> WorkerResponse:
        if "seed" in call:
            random.seed(call["seed"])
            np.random.seed(call["seed"])
        return getattr(self, f"_handle_{call['call']}")(call, arrays)

    def _handle_load(self, call: ModelCall, _: Arrays) -> WorkerResponse:
        if self._model is None:
            self._code_directory = TemporaryDirectory()
            self._model = _import_model(
                Path(self._code_directory.name), call["model"], call["code"]
            )
        self._adapter: ModelAdapter = create_adapter(self._model)
        options = self._options = self._adapter.options
        if options.scaled is False and self._adapter.unscaled_scope == "never":
            raise SkerryError(
                "scaled=False needs a scikit-learn estimator without its own get_state, set_state, "
                "train, predict or evaluate function. Remove scaled, or those functions."
            )
        hooks = [h for h in ("evaluate", "aggregate", "stop", "configure") if getattr(options, h)]
        methods, revision = self._adapter.resolve_methods(), str(options.revision)
        is_single_round = self._adapter.is_single_round and not options.train
        return {
            "methods": methods,
            "hooks": hooks,
            "once": is_single_round,
            "revision": revision,
            "unscaled": self._adapter.unscaled_scope,
        }, {}

    def _handle_rows(self, call: ModelCall, arrays: Arrays) -> WorkerResponse:
        for name in call["forget"]:
            del self._examples[name]
        if "arrow" in arrays:
            import polars as pl

            frame = pl.read_ipc_stream(io.BytesIO(arrays["arrow"].data))
            arrays = {column.name: column.to_numpy() for column in frame}
        self._examples[call["rows"]] = arrays
        return None, {}

    def _handle_start(self, call: ModelCall, _: Arrays) -> WorkerResponse:
        return None, self._adapter.extract_state(self._adapter.build_model(call))

    def _handle_train(self, call: ModelCall, state: Arrays) -> WorkerResponse:
        model, (x, y) = (
            self._adapter.restore_model(call, state, for_training=True),
            self._copy_examples(call),
        )
        if self._options.train:
            self._options.train(model, x, y, call["settings"])
        else:
            self._adapter.train_model(model, x, y, call)
        return None, self._adapter.extract_state(model)

    def _handle_predict(self, call: ModelCall, state: Arrays) -> WorkerResponse:
        model, x = self._adapter.restore_model(call, state), self._copy_examples(call)[0]
        custom_predict = self._options.predict
        y = to_numpy_array(
            custom_predict(model, x) if custom_predict else self._adapter.predict(model, x, call)
        )
        return None, {"y": (y[:, None] if y.ndim == 1 else y).astype(np.float32)}

    def _handle_evaluate(self, call: ModelCall, state: Arrays) -> WorkerResponse:
        assert self._options.evaluate
        loss = self._options.evaluate(
            self._adapter.restore_model(call, state), *self._copy_examples(call)
        )
        return None, {"loss": np.array(float(loss))}

    def _handle_aggregate(self, call: ModelCall, stacked_states: Arrays) -> WorkerResponse:
        assert self._options.aggregate
        counts = call["counts"]
        states = [
            {name: v[i, ...] for name, v in stacked_states.items()} for i in range(len(counts))
        ]
        merged = self._options.aggregate(states, counts).items()
        return None, {
            name: to_numpy_array(v).astype(stacked_states.get(name, to_numpy_array(v)).dtype)
            for name, v in merged
        }

    def _handle_stop(self, call: ModelCall, _: Arrays) -> WorkerResponse:
        assert self._options.stop
        return bool(self._options.stop(call["history"])), {}

    def _handle_configure(self, call: ModelCall, _: Arrays) -> WorkerResponse:
        assert self._options.configure
        settings = self._options.configure(call["history"]) or {}
        return {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()}, {}

    def _copy_examples(self, call: ModelCall) -> list[np.ndarray]:
        """Return copies of x and, if it was sent, y. A model may modify them in place."""
        return [np.array(values) for values in self._examples[call["rows"]].values()]


def _import_model(directory: Path, model: str, code: dict[str, str]) -> Any:
    for name, text in code.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")
    # An earlier version of these files may be loaded, in a notebook for instance.
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__skerry_packed__"):
            del sys.modules[name]
    file_name, _, attribute = model.partition(":")
    spec = util.spec_from_file_location(f"skerry_job_{Path(file_name).stem}", directory / file_name)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    sys.path.insert(0, str(directory))
    previous_modules = set(sys.modules)
    spec.loader.exec_module(module)
    for new_module in (sys.modules[name] for name in sys.modules.keys() - previous_modules):
        if str(getattr(new_module, "__dict__", {}).get("__file__")).startswith(str(directory)):
            vars(new_module)["__skerry_packed__"] = True
    if not hasattr(module, attribute):
        raise SkerryError(f"{file_name} defines nothing named {attribute}.")
    return getattr(module, attribute)
