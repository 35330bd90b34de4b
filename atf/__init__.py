"""Acceptance tests for GPU scheduling in Slurm. These names are the public ones."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathlib import Path

    from atf.cluster.attached import Attached
    from atf.cluster.node import Gpu, Node
    from atf.cluster.shape import NodeShape, Shape
    from atf.cluster.site import Site
    from atf.errors import AtfError, BadInput, CouldNotCheck, NotApplicable, Refused, Wrong
    from atf.functions.commands import (
        make_bash_script,
        repeat_command_until,
        run_command,
        run_command_error,
        run_command_exit,
        run_command_output,
    )
    from atf.functions.daemons import (
        get_user_name,
        get_version,
        is_slurmctld_running,
        require_version,
        restart_slurm,
    )
    from atf.functions.fields import (
        get_config_parameter,
        get_job,
        get_job_parameter,
        get_node_parameter,
        get_nodes,
        get_reservation_parameter,
        get_step_parameter,
        node_range_to_list,
        range_to_list,
    )
    from atf.functions.jobs import (
        cancel_all_jobs,
        cancel_jobs,
        run_job,
        run_job_nodes,
        run_job_output,
        submit_job_sbatch,
    )
    from atf.functions.requirements import (
        require_accounting,
        require_auto_config,
        require_config_file,
        require_config_parameter,
        require_config_parameter_includes,
        require_nodes,
        require_slurm_running,
        require_tty,
    )
    from atf.functions.steps import check_steps_delayed
    from atf.functions.waiting import (
        assert_file_contents,
        repeat_until,
        wait_for_file,
        wait_for_job_state,
        wait_for_node_state,
    )
    from atf.jobs.cluster import Cluster
    from atf.jobs.job import Job
    from atf.jobs.step import Step
    from atf.jobs.task import Task
    from atf.plugin.fixtures import needs
    from atf.sandbox.provider import Sandbox
    from atf.slurm.commands import Result
    from atf.slurm.gres import Allocation

    module_tmp_path: Path
    nodes: dict[str, dict[str, Any]]
    properties: dict[str, str]

__all__ = [
    "Allocation",
    "AtfError",
    "Attached",
    "BadInput",
    "Cluster",
    "CouldNotCheck",
    "Gpu",
    "Job",
    "Node",
    "NodeShape",
    "NotApplicable",
    "Refused",
    "Result",
    "Sandbox",
    "Shape",
    "Site",
    "Step",
    "Task",
    "Wrong",
    "assert_file_contents",
    "cancel_all_jobs",
    "cancel_jobs",
    "check_steps_delayed",
    "get_config_parameter",
    "get_job",
    "get_job_parameter",
    "get_node_parameter",
    "get_nodes",
    "get_reservation_parameter",
    "get_step_parameter",
    "get_user_name",
    "get_version",
    "is_slurmctld_running",
    "make_bash_script",
    "needs",
    "node_range_to_list",
    "range_to_list",
    "repeat_command_until",
    "repeat_until",
    "require_accounting",
    "require_auto_config",
    "require_config_file",
    "require_config_parameter",
    "require_config_parameter_includes",
    "require_nodes",
    "require_slurm_running",
    "require_tty",
    "require_version",
    "restart_slurm",
    "run_command",
    "run_command_error",
    "run_command_exit",
    "run_command_output",
    "run_job",
    "run_job_nodes",
    "run_job_output",
    "submit_job_sbatch",
    "wait_for_file",
    "wait_for_job_state",
    "wait_for_node_state",
]

# A name is imported when first used, so that a command such as `atf gpu hold` starts at once.
_HOMES = (
    "errors", "slurm.commands", "slurm.gres", "cluster.shape", "cluster.site", "cluster.node",
    "sandbox.provider", "cluster.attached", "jobs.cluster", "jobs.job", "functions.fields",
    "functions.waiting", "functions.commands", "functions.requirements", "functions.jobs",
    "functions.steps", "functions.daemons", "plugin.fixtures",
)  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "module_tmp_path":
            return importlib.import_module("atf.functions.context").current().tmp_path
        if name == "nodes":
            return importlib.import_module("atf.functions.context").current().nodes
        if name == "properties":
            return importlib.import_module("atf.functions.daemons").properties()
        if name not in __all__:
            raise AttributeError(
                f"module 'atf' has no attribute {name!r}. If Slurm's own test library has it, "
                "slurm-atf lacks it: docs/function-api.md lists the names that it offers"
            )
        homes = (vars(importlib.import_module(f"atf.{home}")) for home in _HOMES)
        globals()[name] = next(home[name] for home in homes if name in home)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
