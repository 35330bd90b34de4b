# The public names. lazy_loader reads this file, and imports each name when it is first used.

import pathlib
import typing

from .cluster.attached import Attached as Attached
from .cluster.node import Gpu as Gpu
from .cluster.node import Node as Node
from .cluster.shape import NodeShape as NodeShape
from .cluster.shape import Shape as Shape
from .cluster.site import Site as Site
from .errors import AtfError as AtfError
from .errors import BadInput as BadInput
from .errors import CouldNotCheck as CouldNotCheck
from .errors import NotApplicable as NotApplicable
from .errors import Refused as Refused
from .errors import Wrong as Wrong
from .functions.commands import make_bash_script as make_bash_script
from .functions.commands import repeat_command_until as repeat_command_until
from .functions.commands import run_command as run_command
from .functions.commands import run_command_error as run_command_error
from .functions.commands import run_command_exit as run_command_exit
from .functions.commands import run_command_output as run_command_output
from .functions.daemons import get_user_name as get_user_name
from .functions.daemons import get_version as get_version
from .functions.daemons import is_slurmctld_running as is_slurmctld_running
from .functions.daemons import require_version as require_version
from .functions.daemons import restart_slurm as restart_slurm
from .functions.fields import get_config_parameter as get_config_parameter
from .functions.fields import get_job as get_job
from .functions.fields import get_job_parameter as get_job_parameter
from .functions.fields import get_node_parameter as get_node_parameter
from .functions.fields import get_nodes as get_nodes
from .functions.fields import get_reservation_parameter as get_reservation_parameter
from .functions.fields import get_step_parameter as get_step_parameter
from .functions.fields import node_range_to_list as node_range_to_list
from .functions.fields import range_to_list as range_to_list
from .functions.jobs import cancel_all_jobs as cancel_all_jobs
from .functions.jobs import cancel_jobs as cancel_jobs
from .functions.jobs import run_job as run_job
from .functions.jobs import run_job_nodes as run_job_nodes
from .functions.jobs import run_job_output as run_job_output
from .functions.jobs import submit_job_sbatch as submit_job_sbatch
from .functions.requirements import require_accounting as require_accounting
from .functions.requirements import require_auto_config as require_auto_config
from .functions.requirements import require_config_file as require_config_file
from .functions.requirements import require_config_parameter as require_config_parameter
from .functions.requirements import (
    require_config_parameter_includes as require_config_parameter_includes,
)
from .functions.requirements import require_nodes as require_nodes
from .functions.requirements import require_slurm_running as require_slurm_running
from .functions.requirements import require_tty as require_tty
from .functions.steps import check_steps_delayed as check_steps_delayed
from .functions.waiting import assert_file_contents as assert_file_contents
from .functions.waiting import repeat_until as repeat_until
from .functions.waiting import wait_for_file as wait_for_file
from .functions.waiting import wait_for_job_state as wait_for_job_state
from .functions.waiting import wait_for_node_state as wait_for_node_state
from .jobs.cluster import Cluster as Cluster
from .jobs.job import Job as Job
from .jobs.step import Step as Step
from .jobs.task import Task as Task
from .plugin.fixtures import needs as needs
from .sandbox.provider import Sandbox as Sandbox
from .slurm.commands import Result as Result
from .slurm.gres import Allocation as Allocation

module_tmp_path: pathlib.Path
nodes: dict[str, dict[str, typing.Any]]
properties: dict[str, str]
