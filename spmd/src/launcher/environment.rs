//! Recognises a task of a larger job whose launcher offers neither PMI-1 nor PMIx.
//!
//! Each such task would run as a job of one rank, and that looks like success.

use crate::error::{Error, Result};

/// The variables that a launcher gives its tasks.
struct Marks {
    launcher: &'static str,
    /// Counts tasks. A count that a batch script has too, such as `SLURM_NTASKS`, will not do.
    size: Option<&'static str>,
    rank: &'static str,
    cure: &'static str,
}

const GENERAL_CURE: &str = "start the job with rucx-run, mpiexec, mpirun or srun --mpi=pmix";

const fn marks(launcher: &'static str, size: Option<&'static str>, rank: &'static str, cure: &'static str) -> Marks {
    Marks { launcher, size, rank, cure }
}

/// A launcher comes before the resource managers that it may run under, whose variables it passes on.
const LAUNCHERS: [Marks; 9] = [
    marks(
        "Open MPI",
        Some("OMPI_COMM_WORLD_SIZE"),
        "OMPI_COMM_WORLD_RANK",
        "use Open MPI 3 or later, and let its PMIX_ variables reach the program",
    ),
    marks("MVAPICH", Some("MV2_COMM_WORLD_SIZE"), "MV2_COMM_WORLD_RANK", "use its mpiexec in place of mpirun_rsh"),
    marks("torchrun", Some("ROLE_WORLD_SIZE"), "ROLE_RANK", GENERAL_CURE),
    marks("jsrun", Some("JSM_NAMESPACE_SIZE"), "JSM_NAMESPACE_RANK", "let its PMIX_ variables reach the program"),
    marks("PALS", Some("PALS_LOCAL_SIZE"), "PALS_RANKID", "use mpiexec --pmi=pmix"),
    marks("aprun", None, "ALPS_APP_PE", GENERAL_CURE),
    marks("Flux", Some("FLUX_JOB_SIZE"), "FLUX_TASK_RANK", "use flux run -o pmi=simple"),
    marks("Slurm", Some("SLURM_STEP_NUM_TASKS"), "SLURM_PROCID", "use srun --mpi=pmix or srun --mpi=pmi2"),
    marks("a launcher", Some("PMI_SIZE"), "PMI_RANK", "let its PMI_FD reach the program, or use rucx-run or mpiexec"),
];

/// Fails unless this process is the only task. `variable` reads the environment.
pub(super) fn require_single_task(variable: impl Fn(&str) -> Option<String>) -> Result<()> {
    if variable("PMI_PORT").is_some() {
        let reason =
            "PMI_PORT is set, but only PMI-1 over PMI_FD and PMIx are supported; use mpiexec without -pmi-port";
        return Err(Error::Launcher(reason.into()));
    }
    let above = |name: &'static str, most: u64| {
        variable(name)?.trim().parse().ok().filter(|&value: &u64| value > most).map(|value| (name, value))
    };
    for Marks { launcher, size, rank, cure } in LAUNCHERS {
        if let Some((name, value)) = size.and_then(|size| above(size, 1)).or_else(|| above(rank, 0)) {
            return Err(Error::Launcher(format!(
                "this process is one of several tasks, started by {launcher} with neither PMI nor PMIx \
                 ({name}={value}); {cure}. For a job of one rank in each task, put `rucx-run -n 1` before the program"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(environment: &str) -> Result<()> {
        let value = |name: &str| environment.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        require_single_task(|name| value(name).map(str::to_owned))
    }

    #[test]
    fn one_of_several_tasks_is_refused_with_the_cure() {
        for (environment, expected) in [
            ("SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=0", "(SLURM_STEP_NUM_TASKS=3); use srun --mpi=pmix"),
            ("SLURM_NTASKS=3 SLURM_PROCID=2", "(SLURM_PROCID=2); use srun --mpi=pmix"),
            ("SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_SIZE=8", "started by Open MPI"),
            ("SLURM_STEP_NUM_TASKS=2 PMI_SIZE=2", "started by Slurm"),
            ("FLUX_JOB_SIZE=2 FLUX_TASK_RANK=0", "pmi=simple"),
            ("ALPS_APP_PE=1", "started by aprun"),
            ("PMI_SIZE=2 PMI_RANK=0", "PMI_FD"),
            ("PMI_PORT=host:1", "-pmi-port"),
        ] {
            let error = verdict(environment).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_single_task_or_a_batch_script_is_a_job_of_one() {
        for environment in [
            "",
            "SLURM_NTASKS=3 SLURM_PROCID=0",
            "SLURM_NTASKS=3 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0",
            "OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0",
            "SLURM_STEP_NUM_TASKS= PMI_RANK=none",
        ] {
            assert!(verdict(environment).is_ok(), "{environment}");
        }
    }
}
