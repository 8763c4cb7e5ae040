"""Selects a GPU's backend where Triton's own build of its launcher finds no C compiler. It prints JSON."""

import contextlib
import json
import os
import tempfile
import warnings
from unittest import mock

import torch
from triton.runtime.build import compile_module_from_src

from fused_optim_kernels import select_backend
from tests.support.stand_in import standing_in_for


def main():
    report = {}
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, PATH=empty, TRITON_CACHE_DIR=empty),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        standing_in_for("sm_90") as driver,
        warnings.catch_warnings(record=True) as caught,
    ):
        os.environ.pop("CC", None)
        warnings.simplefilter("always")
        driver.launcher_cls = lambda *_: compile_module_from_src("", "launcher")
        report["backends"] = [select_backend(torch.device("cuda", index)).name for index in range(2)]
        try:
            select_backend(torch.device("cuda", 0), "triton")
        except RuntimeError as error:
            report["error"] = str(error)
    print(json.dumps(report | {"warnings": [str(warning.message) for warning in caught]}))


if __name__ == "__main__":
    main()
