//! Builds the list of tests, and gives each a runtime and a deadline.

mod child;
mod group;
mod link;
mod log;
pub(crate) mod network;
mod port;
mod row;

use std::cell::Cell;
use std::process::ExitCode;
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{env, panic, thread};

use fabric_async::{Capabilities, EndpointKind};
use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};

pub(crate) use self::child::{Child, Role, roles};
pub(crate) use self::group::{BRIEF_LIMIT, NEVER, join_all, on_each, short_limit};
pub(crate) use self::link::{End, Link};
pub(crate) use self::log::{count_warnings, has_warned};
pub(crate) use self::port::KeptPort;
pub(crate) use self::row::Row;

/// The rows that one process can run, since it can load only one library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Suite {
    /// The real providers that need no hardware.
    Software,
    /// The test layer's imitations.
    Layer,
    /// verbs, in the emulated guest.
    Verbs,
}

pub(crate) type Outcome = anyhow::Result<()>;

pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) applies: fn(&Row) -> bool,
    pub(crate) run: fn(Row) -> LocalBoxFuture<'static, Outcome>,
}

/// Lists a module's cases, each an `async fn(Row) -> Outcome`, under the rows that it applies to.
macro_rules! cases {
    ($($applies:expr => [$($case:ident),* $(,)?]),* $(,)?) => {
        pub(super) const CASES: &[$crate::harness::Case] = &[$($($crate::harness::Case {
            name: concat!(module_path!(), "::", stringify!($case)),
            applies: $applies,
            run: |row| Box::pin($case(row)),
        }),*),*];
    };
}

pub(crate) use cases;

thread_local! {
    static LAST_PANIC: Cell<String> = const { Cell::new(String::new()) };
}

/// The `main` of a test binary, and of the processes that its cases start.
pub fn main(suite: Suite) -> ExitCode {
    let role = child::requested_role();
    if role.is_none() {
        prepare_environment(suite);
    }
    log::start();
    if let Some(role) = role {
        return child::play(suite, &role);
    }

    // Cases run side by side, and some panic on purpose, so each failure must carry its own message.
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        let _ = LAST_PANIC.try_with(|last| last.set(info.to_string()));
        print(info);
    }));

    let repeats = match count_in("FABRIC_TEST_REPEATS") {
        Ok(repeats) => repeats.unwrap_or(1),
        Err(error) => {
            eprintln!("error: {error:#}");
            return ExitCode::FAILURE;
        }
    };
    let mut trials = Vec::new();
    for row in Row::all_with_socket(suite) {
        for case in crate::cases::on(row) {
            let name = case.name.trim_start_matches("fabric_integration::cases::");
            let run =
                move || run_with_deadline(case, row).map_err(|error| format!("{error:?}").into());
            trials.extend((0..repeats).map(|_| Trial::test(format!("{row}::{name}"), run)));
        }
    }
    let mut arguments = Arguments::from_args();
    // Cases spend about half their time waiting, except where emulation makes everything slow.
    if suite != Suite::Verbs {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        arguments.test_threads.get_or_insert(cores + 2);
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn prepare_environment(suite: Suite) {
    let set = |name: &str, value: &std::ffi::OsStr| {
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var(name, value) }
    };
    for provider in ["TCP", "NET", "SOCKETS", "UDP"] {
        set(&format!("FI_{provider}_IFACE"), "lo".as_ref());
    }
    if suite == Suite::Layer {
        // The imitations need few of rxm's buffers, and filling its 4,096 is most of a case's time.
        set("FI_OFI_RXM_MSG_RX_SIZE", "512".as_ref());
        // The library sets this for rxm, but cannot know that rxm is underneath.
        set("FI_OFI_RXM_SAR_LIMIT", "0".as_ref());
        let variable = fabric_async::raw::sys::LIBRARY_VARIABLE;
        if let Some(real) = env::var_os(variable).filter(|real| !real.is_empty()) {
            set("FABRIC_LAYER_REAL", &real);
        }
        let own_path = env::current_exe().expect("the test knows its own path");
        set(
            variable,
            own_path.with_file_name("libfabric_test_layer.so").as_ref(),
        );
    }
}

fn run_with_deadline(case: &'static Case, row: Row) -> Outcome {
    let is_slow = row.suite == Suite::Verbs || is_full_size();
    let limit = Duration::from_secs(if is_slow { 240 } else { 120 });
    let limit = limit.saturating_add(Duration::from_secs(model_scripts()?.unwrap_or(0)) * 5);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let outcome = panic::catch_unwind(|| block_on(|| (case.run)(row)));
        sender.send(outcome.unwrap_or_else(|_| Err(anyhow::anyhow!(LAST_PANIC.take()))))
    });
    match receiver.recv_timeout(limit) {
        Ok(outcome) => outcome,
        Err(_) => anyhow::bail!("not done after {limit:?}"),
    }
}

fn block_on(make: impl FnOnce() -> LocalBoxFuture<'static, Outcome>) -> Outcome {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime
        .worker_threads(2)
        .enable_all()
        .build()?
        .block_on(make())
}

/// Like `mem::forget`, but the value stays reachable, so that the leak checker passes it.
pub(crate) fn forget<T>(value: T) {
    static FORGOTTEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let address = Box::into_raw(Box::new(value)).expose_provenance();
    FORGOTTEN
        .lock()
        .expect("pushing does not panic")
        .push(address);
}

/// Whether the cases that take long at their full size are to have it, as in `make test-full-size`.
pub(crate) fn is_full_size() -> bool {
    env::var_os("FABRIC_TEST_FULL_SIZE").is_some()
}

/// How many scripts each case of the model is to play, if that is set, as in `make test-model`.
pub(crate) fn model_scripts() -> anyhow::Result<Option<u64>> {
    count_in("FABRIC_MODEL_SCRIPTS")
}

fn count_in(variable: &'static str) -> anyhow::Result<Option<u64>> {
    let count = env::var(variable).ok().map(|count| count.parse::<u32>());
    let count = anyhow::Context::context(count.transpose(), variable)?;
    Ok(count.map(u64::from))
}

// The rows that a case can apply to.

pub(crate) fn every_row(_: &Row) -> bool {
    true
}

/// One row, for what does not depend on the provider.
pub(crate) fn tcp(row: &Row) -> bool {
    row.provider == "tcp" && connected(row)
}

pub(crate) fn connected(row: &Row) -> bool {
    row.kind == EndpointKind::Connected
}

pub(crate) fn connectionless(row: &Row) -> bool {
    !connected(row)
}

/// Connected or not.
pub(crate) fn reliable(row: &Row) -> bool {
    row.kind != EndpointKind::Datagram
}

pub(crate) fn rma(row: &Row) -> bool {
    row.has(Capabilities::RMA)
}

/// Those on which ranks can form a group.
pub(crate) fn grouped(row: &Row) -> bool {
    row.kind == EndpointKind::Reliable
}
