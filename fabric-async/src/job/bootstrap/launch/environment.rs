//! Reads what a launcher says in its variables.

use super::identity::JobIdentity;
use super::pmi::Server;
use super::rendezvous::{Lookup, RendezvousPoint};
use crate::job::wire;
use crate::{Error, ErrorKind, Result, host_port};

pub(super) const RENDEZVOUS_VARIABLE: &str = "FABRIC_ASYNC_RENDEZVOUS";

/// Where a port is derived from the job's name. Linux hands out ports above these by itself.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..29_000;

/// Variables of launchers that give a rank, and no size or way to meet that is known here.
const FOREIGN_RANKS: [&str; 5] = [
    "PMIX_RANK",
    "PALS_RANKID",
    "ALPS_APP_PE",
    "MV2_COMM_WORLD_RANK",
    "JSM_NAMESPACE_RANK",
];

/// Launchers from whose rank a script may have set `RANK`: that rank's variable, and the launch's ids.
const STEPS: [(&str, &[&str]); 7] = [
    (OPEN_MPI.rank, OPEN_MPI_JOB),
    ("PMIX_RANK", &["PMIX_NAMESPACE"]),
    ("PALS_RANKID", &["PALS_APID"]),
    ("ALPS_APP_PE", &["ALPS_APP_ID"]),
    ("FLUX_TASK_RANK", &["FLUX_JOB_ID"]),
    (OTHER_PMI.rank, &["PMI_JOBID"]),
    (SLURM.rank, &["SLURM_STEP_ID"]),
];

/// The ids of a batch system's job. The first of each shows that system.
const ALLOCATIONS: [&[&str]; 5] = [
    // The parts of a heterogeneous job have different ids, and all know the first.
    &["SLURM_JOB_ID_HET_GROUP_0"],
    &["SLURM_JOB_ID"],
    &["PBS_JOBID"],
    &["LSB_JOBID", "LSB_JOBINDEX"],
    // Grid Engine. Many other programs set `JOB_ID`.
    &["SGE_TASK_ID", "JOB_ID"],
];

const OPEN_MPI_JOB: &[&str] = &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Launch {
    Alone,
    Pmi(Server),
    Rendezvous {
        rank: usize,
        size: usize,
        point: RendezvousPoint,
    },
}

/// A launcher that only sets variables.
struct Launcher {
    rank: &'static str,
    /// The first that is set counts.
    sizes: &'static [&'static str],
    /// Its ids for the job, which are the same on every rank.
    job: fn(&Variables<'_>) -> JobIdentity,
    /// Rank 0's host, if the launcher tells.
    first_host: fn(&Variables<'_>) -> Option<String>,
    remedy: &'static str,
}

const TORCHRUN: Launcher = Launcher {
    rank: "RANK",
    sizes: &["WORLD_SIZE"],
    job: torchrun_job,
    first_host: |_| None,
    remedy: "or MASTER_ADDR and MASTER_PORT",
};

const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    sizes: &["OMPI_COMM_WORLD_SIZE"],
    job: |variables| variables.job(OPEN_MPI_JOB),
    first_host: |variables| {
        let local = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE");
        (local == variables.get("OMPI_COMM_WORLD_SIZE")).then(|| "127.0.0.1".into())
    },
    remedy: "which `mpirun -x` passes on",
};

const SLURM: Launcher = Launcher {
    rank: "SLURM_PROCID",
    sizes: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"],
    job: |variables| variables.job(&["SLURM_JOB_ID", "SLURM_STEP_ID"]),
    first_host: |variables| match variables.get("SLURM_STEP_NUM_NODES").as_deref() {
        Some("1") => Some("127.0.0.1".into()),
        _ => first_in_node_list(&variables.get("SLURM_STEP_NODELIST")?),
    },
    remedy: "or start the program with srun; RANK=0 WORLD_SIZE=1 runs it alone",
};

/// One that speaks only PMI-2, or a library of its own.
const OTHER_PMI: Launcher = Launcher {
    rank: "PMI_RANK",
    sizes: &["PMI_SIZE"],
    job: |variables| variables.job(&["PMI_JOBID"]),
    first_host: |_| None,
    remedy: "or use a launcher that sets PMI_FD, such as MPICH's mpiexec",
};

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

/// Whether the innermost launcher serves PMIx, and the user has named no other way to meet.
pub(super) fn offers_pmix(lookup: &dyn Fn(&str) -> Option<String>) -> bool {
    let variables = Variables(lookup);
    let has_any = |names: &[&str]| names.iter().any(|name| variables.has(name));
    has_any(&[
        "PMIX_SERVER_URI2",
        "PMIX_SERVER_URI21",
        "PMIX_SERVER_URI3",
        "PMIX_SERVER_URI4",
        "PMIX_SERVER_URI41",
    ]) && !has_any(&[
        "TORCHELASTIC_RUN_ID",
        "PMI_FD",
        "PMI_PORT",
        RENDEZVOUS_VARIABLE,
    ]) && (variables.has(OPEN_MPI.rank) || !variables.has("WORLD_SIZE"))
}

impl Launch {
    /// One launcher often runs inside another, so the innermost is looked for first.
    pub(super) fn detect(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let variables = Variables(lookup);
        if variables.has("TORCHELASTIC_RUN_ID") {
            return TORCHRUN.read(&variables);
        }
        if variables.has("PMI_FD") {
            return Ok(Self::Pmi(Server::Inherited {
                descriptor: variables.number("PMI_FD")?,
                rank: variables.number("PMI_RANK")?,
                size: variables.number("PMI_SIZE")?,
            }));
        }
        if let (Some(address), true) = (variables.get("PMI_PORT"), variables.has("PMI_ID")) {
            let id = variables.number("PMI_ID")?;
            return Ok(Self::Pmi(Server::Listening { address, id }));
        }
        let launchers = [OPEN_MPI, TORCHRUN, SLURM, OTHER_PMI];
        let has_size = |launcher: &&Launcher| launcher.size_variable(&variables).is_some();
        let mut sized = launchers.iter().filter(has_size);
        if let Some(launcher) = sized.clone().find(|launcher| variables.has(launcher.rank)) {
            return launcher.read(&variables);
        }
        // A batch script has a rank too, but it is no step, and has a size only if tasks were asked for.
        let slurm = variables.has("SLURM_STEP_ID").then_some(SLURM.rank);
        let mut ranks =
            (FOREIGN_RANKS.into_iter().chain(slurm)).chain([OPEN_MPI.rank, OTHER_PMI.rank]);
        if let Some(name) = ranks.find(|name| variables.has(name)) {
            return Err(invalid(format!(
                "{name} shows a launcher that does not give the job's size; set RANK, WORLD_SIZE and \
                 {RENDEZVOUS_VARIABLE}=HOST:PORT for each task"
            )));
        }
        sized
            .next()
            .map_or(Ok(Self::Alone), |launcher| launcher.read(&variables))
    }
}

impl Launcher {
    fn size_variable(&self, variables: &Variables<'_>) -> Option<&'static str> {
        self.sizes.iter().copied().find(|name| variables.has(name))
    }

    fn read(&self, variables: &Variables<'_>) -> Result<Launch> {
        let size_variable = self.size_variable(variables).unwrap_or(self.sizes[0]);
        let size = variables.number(size_variable)?;
        if size == 1 {
            return Ok(Launch::Alone);
        }
        if !variables.has(self.rank) {
            return Err(invalid(format!(
                "{size_variable} shows {size} tasks, but {} is not set; start the program with the \
                 launcher, or set RANK=0 WORLD_SIZE=1 to run it alone",
                self.rank
            )));
        }
        let job = (self.job)(variables);
        let (address, lookup) = self.address(variables, &job.name)?.ok_or_else(|| {
            invalid(format!(
                "{size_variable} shows {size} tasks, but not where they can meet; set \
                 {RENDEZVOUS_VARIABLE} to rank 0's HOST:PORT, {}",
                self.remedy
            ))
        })?;
        Ok(Launch::Rendezvous {
            rank: variables.number(self.rank)?,
            size,
            point: RendezvousPoint {
                address,
                lookup,
                job,
            },
        })
    }

    fn address(&self, variables: &Variables<'_>, job: &str) -> Result<Option<(String, Lookup)>> {
        if let Some(address) = variables.get(RENDEZVOUS_VARIABLE) {
            return Ok(Some((address, Lookup::Direct)));
        }
        if variables
            .get("TORCHELASTIC_USE_AGENT_STORE")
            .is_some_and(|uses| uses.eq_ignore_ascii_case("true"))
            && let Some(host) = variables.get("MASTER_ADDR")
        {
            return Ok(Some((
                host_port::text_of((host, variables.number::<u16>("MASTER_PORT")?)),
                Lookup::TorchStore {
                    is_one_host: variables.get("LOCAL_WORLD_SIZE") == variables.get("WORLD_SIZE"),
                },
            )));
        }
        let port = match variables.has("MASTER_PORT") {
            // The program's own torch.distributed may have that port itself.
            true => Some(match variables.number("MASTER_PORT")? {
                u16::MAX => u16::MAX - 1,
                port => port + 1,
            }),
            false => (!job.is_empty()).then(|| {
                let count = DERIVED_PORTS.end - DERIVED_PORTS.start;
                (DERIVED_PORTS.start + wire::digest(job.as_bytes()) % count) as u16
            }),
        };
        let host = (variables.get("MASTER_ADDR")).or_else(|| (self.first_host)(variables));
        let is_node = self.rank == SLURM.rank && !variables.has("MASTER_ADDR");
        let lookup = if is_node {
            Lookup::SlurmNode
        } else {
            Lookup::Direct
        };
        Ok(host
            .zip(port)
            .map(|place| (host_port::text_of(place), lookup)))
    }
}

impl Variables<'_> {
    /// An empty variable counts as unset.
    fn get(&self, name: &str) -> Option<String> {
        Some((self.0)(name)?.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// `NAME="value"` for each of `names` that is set.
    fn describe(&self, names: &[&str]) -> String {
        let pair = |name: &&str| Some(format!("{name}={:?}", self.get(name)?));
        Vec::from_iter(names.iter().filter_map(pair)).join(" ")
    }

    /// The job that a launcher's own `ids` name, or without them the batch job that it runs in.
    fn job(&self, ids: &[&str]) -> JobIdentity {
        let name = self.describe(ids);
        let allocation = ALLOCATIONS.into_iter().find(|ids| self.has(ids[0]));
        let allocation = allocation.filter(|_| name.is_empty());
        JobIdentity {
            allocation: self.describe(allocation.unwrap_or_default()),
            name,
            ..JobIdentity::default()
        }
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        let text =
            (self.get(name)).ok_or_else(|| invalid(format!("the launcher did not set {name}")))?;
        (text.parse()).map_err(|_| {
            invalid(format!(
                "{name} is {text:?}, which is not a number in range"
            ))
        })
    }
}

/// The job of torchrun, or of anything else that sets `RANK`.
fn torchrun_job(variables: &Variables<'_>) -> JobIdentity {
    const RUN_ID: &str = "TORCHELASTIC_RUN_ID";
    // "none" is the default of `--rdzv-id`, which every job shares.
    let mut job = match variables.get(RUN_ID).is_some_and(|id| id != "none") {
        true => variables.job(&[RUN_ID]),
        false => variables.job(&[]),
    };
    if job.name.is_empty() {
        // A launcher that gave this task another number may have started only a part of the job.
        let rank = variables.get("RANK");
        let step = (STEPS.into_iter()).find(|(own, _)| variables.get(own) == rank);
        job.step = variables.describe(step.map_or(&[], |(_, ids)| ids));
    }
    // Each host counts only the restarts that its own failures caused.
    let local_size = variables.get("LOCAL_WORLD_SIZE");
    if local_size.is_none() || local_size == variables.get("WORLD_SIZE") {
        let restarts = variables.describe(&["TORCHELASTIC_RESTART_COUNT"]);
        job.name = format!("{} {restarts}", job.name).trim().into();
    }
    job
}

/// The first host of a list such as `rack[1-2]-node[07-09,12],login`.
fn first_in_node_list(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (literal, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host.push_str(literal);
        let Some(bracketed) = tail.strip_prefix('[') else {
            return Some(host).filter(|host| !host.is_empty());
        };
        let (numbers, after) = bracketed.split_once(']')?;
        host.push_str(numbers.split([',', '-']).next()?);
        rest = after;
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(environment: &str) -> Result<Launch> {
        let pairs = || {
            environment
                .split(' ')
                .filter_map(|pair| pair.split_once('='))
        };
        Launch::detect(&|name| {
            pairs()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.into())
        })
    }

    fn point(environment: &str) -> (usize, usize, String) {
        match detect(environment).unwrap() {
            Launch::Rendezvous { rank, size, point } => (rank, size, point.address),
            other => panic!("{other:?}"),
        }
    }

    const STEP: &str = "SLURM_PROCID=2 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=77 \
                        SLURM_STEP_NODELIST=n[07-08]";

    #[test]
    fn no_launcher_or_one_task_is_a_group_of_one() {
        for environment in [
            "",
            "RANK=3",
            "WORLD_SIZE=",
            "SLURM_PROCID=0 SLURM_NTASKS=1",
            "SLURM_PROCID=0 SLURM_JOB_ID=7",
        ] {
            assert_eq!(detect(environment).unwrap(), Launch::Alone, "{environment}");
        }
        assert_eq!(
            detect(&format!("{STEP} RANK=0 WORLD_SIZE=1")).unwrap(),
            Launch::Alone
        );
    }

    #[test]
    fn slurm_steps_meet_on_their_first_node_at_ports_of_their_own() {
        let [first, second] = [0, 1].map(|step| point(&format!("{STEP} SLURM_STEP_ID={step}")));
        assert_eq!((first.0, first.1), (2, 4));
        assert!(first.2.starts_with("n07:2"), "{first:?}");
        assert_ne!(first.2, second.2);
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let pmi = format!("{STEP} PMI_FD=6 PMI_RANK=1 PMI_SIZE=2");
        assert!(matches!(detect(&pmi), Ok(Launch::Pmi(_))));
        let torchrun =
            "TORCHELASTIC_RUN_ID=x RANK=5 WORLD_SIZE=16 MASTER_ADDR=::1 MASTER_PORT=29500";
        assert_eq!(
            point(&format!("{pmi} {torchrun}")),
            (5, 16, "[::1]:29501".into())
        );
        let mpirun = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 FABRIC_ASYNC_RENDEZVOUS=a:1";
        assert_eq!(point(&format!("{STEP} {mpirun}")), (1, 3, "a:1".into()));
    }

    #[test]
    fn several_tasks_that_cannot_meet_are_an_error_with_the_remedy() {
        for (environment, remedy) in [
            ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR"),
            ("WORLD_SIZE=2", "RANK is not set"),
            ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7", "srun"),
            (
                "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2",
                "mpirun -x",
            ),
            ("PMI_RANK=0 PMI_SIZE=2", RENDEZVOUS_VARIABLE),
            ("PMIX_RANK=1", "WORLD_SIZE"),
            ("SLURM_PROCID=1 SLURM_STEP_ID=0", "WORLD_SIZE"),
            ("PMI_FD=6 PMI_RANK=0", "PMI_SIZE"),
            (
                "RANK=-1 WORLD_SIZE=2 FABRIC_ASYNC_RENDEZVOUS=a:1",
                "RANK is \"-1\"",
            ),
            (
                "RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000",
                "MASTER_PORT",
            ),
        ] {
            let error = detect(environment).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(remedy), "{environment}: {error}");
        }
    }

    /// Whether ranks 0 and 1 are known to be of different jobs, if they have these further variables.
    fn are_told_apart(shared: &str, own: [&str; 2]) -> bool {
        let [first, second] = [0, 1].map(|rank| {
            let all = format!("{} {shared} FABRIC_ASYNC_RENDEZVOUS=a:1", own[rank]);
            match detect(&all.replace('#', &rank.to_string())).unwrap() {
                Launch::Rendezvous { point, .. } => point.job.digest(),
                other => panic!("{other:?}"),
            }
        });
        first.differs_from(second)
    }

    #[test]
    fn each_launchers_id_tells_jobs_apart() {
        let script = "RANK=# WORLD_SIZE=2";
        let torchrun = "RANK=# WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none";
        let srun = "SLURM_PROCID=# SLURM_NTASKS=2 SLURM_JOB_ID=7";
        let mpirun = "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2";
        for (shared, id) in [
            (torchrun, "TORCHELASTIC_RUN_ID"),
            (torchrun, "TORCHELASTIC_RESTART_COUNT"),
            (torchrun, "SLURM_JOB_ID"),
            (srun, "SLURM_JOB_ID"),
            (srun, "SLURM_STEP_ID"),
            (mpirun, "PMIX_NAMESPACE"),
            (mpirun, "OMPI_MCA_ess_base_jobid"),
            ("PMI_RANK=# PMI_SIZE=2", "PMI_JOBID"),
            (&format!("{script} {srun}"), "SLURM_STEP_ID"),
            (&format!("{script} PMIX_RANK=#"), "PMIX_NAMESPACE"),
            (&format!("{script} PALS_RANKID=#"), "PALS_APID"),
            (script, "PBS_JOBID"),
            (script, "LSB_JOBID"),
            (&format!("{script} LSB_JOBID=7"), "LSB_JOBINDEX"),
            (&format!("{script} SGE_TASK_ID=undefined"), "JOB_ID"),
        ] {
            let [one, other] = [1, 2].map(|value| format!("{id}={value}"));
            assert!(are_told_apart(shared, [&one, &other]), "{shared} {id}");
            assert!(!are_told_apart(shared, [&one, &one]), "{shared} {id}");
        }
    }

    #[test]
    fn what_may_differ_within_a_job_does_not_split_it() {
        for (shared, own) in [
            (
                "LOCAL_WORLD_SIZE=1 TORCHELASTIC_RUN_ID=x",
                "TORCHELASTIC_RESTART_COUNT=#",
            ),
            ("TORCHELASTIC_RUN_ID=x", "SLURM_JOB_ID=#"),
            ("SLURM_JOB_ID=7 SLURM_PROCID=0", "SLURM_STEP_ID=#"),
            ("SLURM_JOB_ID_HET_GROUP_0=7", "SLURM_JOB_ID=#"),
            ("", "JOB_ID=#"),
        ] {
            let shared = format!("RANK=# WORLD_SIZE=2 {shared}");
            assert!(!are_told_apart(&shared, [own; 2]), "{shared} {own}");
        }
        assert!(!are_told_apart("RANK=# WORLD_SIZE=2", ["PBS_JOBID=7", ""]));
    }

    #[test]
    fn node_lists() {
        for (list, first) in [
            ("a", Some("a")),
            ("a-1,b[2-3]", Some("a-1")),
            ("r[1-2]-n[07,09-12].x,b", Some("r1-n07.x")),
            ("n[1", None),
            (",", None),
        ] {
            assert_eq!(first_in_node_list(list).as_deref(), first, "{list}");
        }
    }
}
