"""The build backend: scikit-build-core, with nvcc as a requirement where the machine has none."""

import os
import sys
from collections.abc import Callable

import cuda_compiler
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]]


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    nvcc = cuda_compiler.get_requirements(config_settings or {})
    return build.get_requires_for_build_wheel(config_settings) + nvcc


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    nvcc = cuda_compiler.get_requirements(config_settings or {})
    return build.get_requires_for_build_editable(config_settings) + nvcc


def _wrap_build_hook(hook: Callable[..., str]) -> Callable[..., str]:
    def run_hook(
        wheel_directory: str,
        config_settings: Settings | None = None,
        metadata_directory: str | None = None,
    ) -> str:
        settings = dict(config_settings or {})
        if cuda := cuda_compiler.build_environment(settings):
            os.environ.update(cuda)
        else:
            settings["cmake.define.PCAUG_CUDA"] = "OFF"
        try:
            return hook(wheel_directory, settings, metadata_directory)
        except SystemExit:
            if cuda:
                print(f"\nIs the error above nvcc's? {cuda_compiler.REMEDIES}", file=sys.stderr)
            raise

    return run_hook


build_wheel = _wrap_build_hook(build.build_wheel)
build_editable = _wrap_build_hook(build.build_editable)
