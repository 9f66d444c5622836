//! Reads what a launcher says in its variables.

use super::pmi::Server;
use super::rendezvous::Meeting;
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

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Launch {
    Alone,
    Pmi(Server),
    Meet {
        rank: usize,
        size: usize,
        meeting: Meeting,
    },
}

/// A launcher that only sets variables.
struct Launcher {
    rank: &'static str,
    /// The first that is set counts.
    sizes: &'static [&'static str],
    /// Together they tell one job from another.
    job: &'static [&'static str],
    /// Rank 0's host, if the launcher tells.
    first_host: fn(&Variables<'_>) -> Option<String>,
    remedy: &'static str,
}

const TORCHRUN: Launcher = Launcher {
    rank: "RANK",
    sizes: &["WORLD_SIZE"],
    job: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    first_host: |_| None,
    remedy: "or MASTER_ADDR and MASTER_PORT",
};

const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    sizes: &["OMPI_COMM_WORLD_SIZE"],
    job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    first_host: |variables| {
        let local = variables.get("OMPI_COMM_WORLD_LOCAL_SIZE");
        (local == variables.get("OMPI_COMM_WORLD_SIZE")).then(|| "127.0.0.1".into())
    },
    remedy: "which `mpirun -x` passes on",
};

const SLURM: Launcher = Launcher {
    rank: "SLURM_PROCID",
    sizes: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"],
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    first_host: |variables| first_in_node_list(&variables.get("SLURM_STEP_NODELIST")?),
    remedy: "or start the program with srun; RANK=0 WORLD_SIZE=1 runs it alone",
};

/// One that speaks only PMI-2, or a library of its own.
const OTHER_PMI: Launcher = Launcher {
    rank: "PMI_RANK",
    sizes: &["PMI_SIZE"],
    job: &["PMI_JOBID"],
    first_host: |_| None,
    remedy: "or use a launcher that sets PMI_FD, such as MPICH's mpiexec",
};

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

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
        let mut ranks =
            FOREIGN_RANKS
                .into_iter()
                .chain([OPEN_MPI.rank, SLURM.rank, OTHER_PMI.rank]);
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
        let names: Vec<_> = self
            .job
            .iter()
            .filter_map(|name| variables.get(name))
            .collect();
        let job = (!names.is_empty()).then(|| wire::digest(names.join(" ").as_bytes()));
        let address = self.address(variables, job)?.ok_or_else(|| {
            invalid(format!(
                "{size_variable} shows {size} tasks, but not where they can meet; set \
                 {RENDEZVOUS_VARIABLE} to rank 0's HOST:PORT, {}",
                self.remedy
            ))
        })?;
        let job = job.unwrap_or(0);
        Ok(Launch::Meet {
            rank: variables.number(self.rank)?,
            size,
            meeting: Meeting { address, job },
        })
    }

    fn address(&self, variables: &Variables<'_>, job: Option<u64>) -> Result<Option<String>> {
        if let Some(address) = variables.get(RENDEZVOUS_VARIABLE) {
            return Ok(Some(address));
        }
        let port = match variables.has("MASTER_PORT") {
            // torchrun, or the program's own torch.distributed, has that port itself.
            true => Some(match variables.number("MASTER_PORT")? {
                u16::MAX => u16::MAX - 1,
                port => port + 1,
            }),
            false => job.map(|job| {
                (DERIVED_PORTS.start + job % (DERIVED_PORTS.end - DERIVED_PORTS.start)) as u16
            }),
        };
        let host = (variables.get("MASTER_ADDR")).or_else(|| (self.first_host)(variables));
        Ok(host.zip(port).map(host_port::text_of))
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

    fn meeting(environment: &str) -> (usize, usize, String) {
        match detect(environment).unwrap() {
            Launch::Meet {
                rank,
                size,
                meeting,
            } => (rank, size, meeting.address),
            other => panic!("{other:?}"),
        }
    }

    const STEP: &str = "SLURM_PROCID=2 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=77 \
                        SLURM_STEP_NODELIST=n[07-08]";

    #[test]
    fn no_launcher_or_one_task_is_a_group_of_one() {
        for environment in ["", "RANK=3", "WORLD_SIZE=", "SLURM_PROCID=0 SLURM_NTASKS=1"] {
            assert_eq!(detect(environment).unwrap(), Launch::Alone, "{environment}");
        }
        assert_eq!(
            detect(&format!("{STEP} RANK=0 WORLD_SIZE=1")).unwrap(),
            Launch::Alone
        );
    }

    #[test]
    fn slurm_steps_meet_on_their_first_node_at_ports_of_their_own() {
        let [first, second] = [0, 1].map(|step| meeting(&format!("{STEP} SLURM_STEP_ID={step}")));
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
            meeting(&format!("{pmi} {torchrun}")),
            (5, 16, "[::1]:29501".into())
        );
        let mpirun = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 FABRIC_ASYNC_RENDEZVOUS=a:1";
        assert_eq!(meeting(&format!("{STEP} {mpirun}")), (1, 3, "a:1".into()));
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
