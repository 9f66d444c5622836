//! What concerns a whole process: its environment, its signals and its log.

use std::io;
use std::process::Command;
use std::{env, mem, ptr, thread};

use anyhow::Result;
use fabric_async::raw::sys::LIBRARY_VARIABLE;
use fabric_async::{Connection, Domain, Endpoint, Error, ErrorKind, Listener, providers};

const CHILD_VARIABLE: &str = "FABRIC_TEST_ALONE";
const DEADLINE_SECONDS: u32 = 60;

/// Runs the calling test again in a process with these `variables`, and `body` only there. `check`
/// gets what that process printed.
fn alone(
    variables: &[(&str, &str)],
    body: impl Future<Output = Result<()>>,
    check: impl FnOnce(&str),
) -> Result<()> {
    if env::var_os(CHILD_VARIABLE).is_some() {
        // SAFETY: it only sets a timer, whose signal ends a process that hangs.
        unsafe { libc::alarm(DEADLINE_SECONDS) };
        return tokio::runtime::Runtime::new()?.block_on(body);
    }
    let test = thread::current();
    let output = Command::new(env::current_exe()?)
        .args(["--exact", test.name().expect("it is named after the test")])
        .args(["--nocapture"])
        .env(CHILD_VARIABLE, "1")
        .envs(["TCP", "NET", "SOCKETS", "UDP"].map(|name| (format!("FI_{name}_IFACE"), "lo")))
        .envs(variables.iter().copied())
        .output()?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(
        printed.contains("1 passed") && output.status.success(),
        "{}: {printed}",
        output.status
    );
    check(&printed);
    Ok(())
}

#[track_caller]
fn assert_not_found(error: Option<Error>, kind: ErrorKind, parts: &[&str]) {
    let error = error.expect("it fails");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        parts.iter().all(|part| error.to_string().contains(part)),
        "{error}"
    );
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::NotFound);
}

async fn expect_no_library(cause: &str) -> Result<()> {
    for (call, error) in [
        ("list providers", providers().err()),
        ("open a domain", Domain::new().err()),
        ("bind", Listener::bind("127.0.0.1:0").await.err()),
        ("bind", Endpoint::bind("127.0.0.1:0").await.err()),
    ] {
        let advice = "apt install libfabric1";
        assert_not_found(
            error,
            ErrorKind::NoLibrary,
            &[call, cause, advice, LIBRARY_VARIABLE],
        );
    }
    let plain = std::net::TcpListener::bind("127.0.0.1:0")?;
    let made = Connection::connect(plain.local_addr()?).await;
    assert_not_found(made.err(), ErrorKind::NoLibrary, &["connect to", cause]);
    Ok(())
}

#[test]
fn a_missing_library_is_an_error_that_says_how_to_get_it() -> Result<()> {
    let file = "libfabric-absent.so";
    alone(&[(LIBRARY_VARIABLE, file)], expect_no_library(file), |_| {})
}

#[test]
fn another_library_is_not_taken_for_libfabric() -> Result<()> {
    alone(
        &[(LIBRARY_VARIABLE, "libm.so.6")],
        expect_no_library("fi_version"),
        |_| {},
    )
}

#[test]
fn fi_provider_narrows_the_choice() -> Result<()> {
    let body = async {
        assert!(
            providers()?
                .iter()
                .all(|one| one.name().starts_with("sockets"))
        );
        assert_eq!(Domain::new()?.provider().name(), "sockets");
        let listener = Listener::bind("127.0.0.1:0").await?;
        assert_eq!(listener.domain().provider().name(), "sockets");
        let excluded = Domain::builder().provider("tcp").build().err();
        let parts = ["FI_PROVIDER \"sockets\"", "available: sockets"];
        assert_not_found(excluded, ErrorKind::NoProvider, &parts);
        Ok(())
    };
    alone(&[("FI_PROVIDER", "sockets")], body, |_| {})
}

#[test]
fn an_unknown_fi_provider_is_named() -> Result<()> {
    let body = async {
        assert_not_found(
            Domain::new().err(),
            ErrorKind::NoProvider,
            &["FI_PROVIDER \"warp\""],
        );
        Ok(())
    };
    alone(&[("FI_PROVIDER", "warp")], body, |_| {})
}

/// Each standard signal's handler and flags.
fn dispositions() -> Vec<(i32, usize, i32)> {
    let of = |signal| {
        // SAFETY: all zeros is a valid `sigaction`, and a null new action only queries.
        let action = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &raw mut action);
            action
        };
        // The C library adds a flag of its own to whatever is put back.
        let meaningful =
            libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART | libc::SA_RESETHAND;
        (signal, action.sa_sigaction, action.sa_flags & meaningful)
    };
    (1..32).map(of).collect()
}

#[test]
fn loading_the_library_and_opening_shm_leave_signals_alone() -> Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let body = async {
        let mut interrupts = signal(SignalKind::interrupt())?;
        let before = dispositions();
        providers()?;
        assert_eq!(dispositions(), before);
        let shm = Endpoint::builder().domain(&Domain::builder().provider("shm").build()?);
        let a = shm.open().await?;
        let b = shm.open().await?;
        assert_eq!(dispositions(), before);

        // shm's own handler would unlink the endpoints, so that they could no longer meet.
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::INT)?;
        interrupts.recv().await;
        a.insert(b.address())?.send("hello").await?;
        assert_eq!(b.recv().await?.as_deref(), Some(&b"hello"[..]));
        Ok(())
    };
    alone(&[], body, |_| {})
}

#[test]
fn set_up_and_failures_are_traced() -> Result<()> {
    let body = async {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        log.with_ansi(false).init();
        let listener = Listener::builder()
            .provider("tcp")
            .bind("127.0.0.1:0")
            .await?;
        let (address, client) = (listener.local_addr(), Connection::builder().provider("tcp"));
        let rejecting = async { listener.request().await?.reject(b"not today") };
        let (made, rejected) = tokio::join!(client.connect(address), rejecting);
        assert!(made.is_err() && rejected.is_ok());
        let (connection, _) = tokio::try_join!(client.connect(address), listener.accept())?;
        connection.shutdown().await?;
        assert!(connection.send("late").await.is_err());
        Ok(())
    };
    alone(&[], body, |log| {
        for (event, detail) in [
            ("opened a domain", "tcp (connected)"),
            ("listening", "address=127.0.0.1:"),
            ("rejected a client", "peer=127.0.0.1:"),
            ("an endpoint failed", "not today"),
            ("connected", "remote=127.0.0.1:"),
            ("a transfer failed", "send on tcp"),
            ("connected", "open{address=127.0.0.1:"),
        ] {
            let is_it = |line: &str| line.contains(event) && line.contains(detail);
            assert!(
                log.lines().any(is_it),
                "no {event:?} with {detail:?} in:\n{log}"
            );
        }
    })
}

/// Opens a domain with everything logged.
async fn log_everything() -> Result<()> {
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    log.with_ansi(false).init();
    // It is still open at the exit, when libfabric logs the most.
    mem::forget(Domain::builder().provider("tcp").build()?);
    Ok(())
}

#[test]
fn the_log_of_libfabric_is_traced() -> Result<()> {
    alone(&[], log_everything(), |log| {
        let is_it = |line: &str| {
            line.contains("TRACE libfabric: registering provider: tcp")
                && line.contains("provider=core subsystem=\"core\"")
        };
        assert!(log.lines().any(is_it), "{log}");
        assert!(!log.contains("panicked"), "{log}");
    })
}

#[test]
fn fi_log_level_keeps_the_log_of_libfabric_as_it_is() -> Result<()> {
    alone(&[("FI_LOG_LEVEL", "info")], log_everything(), |log| {
        assert!(log.contains("<info> registering provider: tcp"), "{log}");
        assert!(!log.contains("TRACE libfabric"), "{log}");
    })
}
