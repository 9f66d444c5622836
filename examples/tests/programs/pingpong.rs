//! `pingpong` against libfabric's own `fi_pingpong`, and against itself.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::process::{Process, command, example, free_port, in_time, run, success};

/// Few, because `fi_pingpong` spins, and so each can cost a time slice on a busy machine.
const ROUNDS: &str = "3";

type Program = fn(args: &str) -> Process;

fn stock(args: &str) -> Process {
    Process::start_from("libfabric-bin", &mut command("fi_pingpong", args))
}

fn ours(args: &str) -> Process {
    run("pingpong", args)
}

/// Ours on the libfabric that `fi_pingpong` uses, for providers whose versions cannot talk to each
/// other. In each such case, `fi_pingpong` on 1.17 also fails against itself on 2.6.
fn ours_on_stock_library(args: &str) -> Process {
    Process::start(example("pingpong", args).env_remove("FABRIC_ASYNC_LIBFABRIC"))
}

/// Starts our server, and gives the arguments by which a client finds it.
async fn our_server(ours: Program, flags: &str) -> (Process, String) {
    let mut server = ours(&format!("{flags} -B 0"));
    let address = server.address().await;
    (server, format!("-P {} {}", address.port(), address.ip()))
}

/// Checks that either program's table has `sizes` rows, each with every message answered.
#[track_caller]
fn assert_table(output: &str, sizes: usize) {
    let rows: Vec<_> = output.lines().skip(1).collect();
    assert_eq!(rows.len(), sizes, "{output}");
    for row in rows {
        let cells: Vec<_> = row.split_whitespace().collect();
        assert_eq!(
            [cells[1], cells[2].trim_start_matches('=')],
            [ROUNDS; 2],
            "{output}"
        );
    }
}

async fn serve(ours: Program, client: Program, flags: &str, sizes: usize) {
    let flags = format!("{flags} -c -I {ROUNDS}");
    let (server, place) = our_server(ours, &flags).await;
    let client = client(&format!("{flags} {place}"));
    let (served, asked) = tokio::join!(server.succeeds(), client.succeeds());
    assert_table(&served, sizes);
    assert_table(&asked, sizes);
}

async fn call_stock(ours: Program, flags: &str, sizes: usize) {
    let (flags, port) = (format!("{flags} -c -I {ROUNDS}"), free_port());
    let server = stock(&format!("{flags} -B {port}"));
    // It gives no sign that it listens, and would take a probe for its one client.
    let client = in_time(async {
        loop {
            let output = ours(&format!("{flags} -P {port} 127.0.0.1")).finish().await;
            if !String::from_utf8_lossy(&output.stderr)
                .starts_with("error: connect to 127.0.0.1 port")
            {
                return success(output);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    });
    let (served, asked) = tokio::join!(server.succeeds(), client);
    assert_table(&served, sizes);
    assert_table(&asked, sizes);
}

macro_rules! against_stock {
    ($($name:ident: $ours:ident, $flags:literal, $sizes:literal;)*) => {$(
        mod $name {
            #[tokio::test]
            async fn as_server() {
                super::serve(super::$ours, super::stock, $flags, $sizes).await;
            }

            #[tokio::test]
            async fn as_client() {
                super::call_stock(super::$ours, $flags, $sizes).await;
            }
        }
    )*};
}

against_stock! {
    msg: ours, "-p tcp -e msg", 6;
    msg_all_sizes: ours, "-p tcp -e msg -S all", 46;
    rdm: ours, "-p tcp;ofi_rxm -e rdm", 6;
    // On 1.17 rxm leaves tags to tcp, whereas on 2.6 they are in its own header.
    rdm_tagged: ours_on_stock_library, "-p tcp;ofi_rxm -e rdm -m tagged", 6;
    // The layout of the shared memory has a version, which must match.
    rdm_shm: ours_on_stock_library, "-p shm -e rdm", 6;
    dgram: ours, "-p udp", 3;
}

/// The stock program on the loadable build of the `local` provider, which Cargo puts beside this test.
fn stock_with_local(args: &str) -> Process {
    let own_path = std::env::current_exe().unwrap();
    let mut stock = command("fi_pingpong", args);
    Process::start_from(
        "libfabric-bin",
        stock.env("FI_PROVIDER_PATH", own_path.parent().unwrap()),
    )
}

#[tokio::test]
async fn the_stock_program_runs_on_the_loadable_local_provider() {
    serve(ours, stock_with_local, "-p local -e rdm -S all", 46).await;
    serve(ours, stock_with_local, "-p local -e rdm -m tagged", 6).await;
}

/// Only sockets has tags on connections. Its listeners refuse a client that has more capabilities than
/// they do, and our domains always have untagged messages, so the stock program cannot be the server.
#[tokio::test]
async fn tags_on_a_connection() {
    let flags = "-p sockets -e msg -m tagged -S 4096";
    serve(ours, ours, flags, 1).await;
    // A listener on 2.6 refuses a client on 1.17.
    serve(ours_on_stock_library, stock, flags, 1).await;
}

#[tokio::test]
async fn it_plays_against_itself() {
    serve(ours, ours, "", 3).await;
    serve(ours, ours, "-p tcp -d lo -e RDM -m tagged -S 0", 1).await;
}

#[tokio::test]
async fn wrong_bytes_are_caught_and_the_peer_notices() {
    let flags = "-p tcp -e rdm -S 64";
    let (server, place) = our_server(ours, &format!("{flags} -c")).await;
    let client = ours(&format!("{flags} {place}"));
    server.fails_with("wrong bytes").await;
    client
        .fails_with("the peer closed the control connection")
        .await;
}

#[tokio::test]
async fn a_size_above_the_limit_is_refused() {
    let (server, place) = our_server(ours, "-p udp -S 100000").await;
    let client = ours(&format!("-p udp {place}"));
    server.fails_with("largest message is").await;
    client
        .fails_with("the peer closed the control connection")
        .await;
}

#[tokio::test]
async fn a_stranger_on_the_control_port_is_an_error() {
    let mut server = ours("-B 0");
    let address = server.address().await;
    let mut stranger = in_time(TcpStream::connect(address)).await.unwrap();
    in_time(stranger.write_all(b"GET / HTTP/1.0\r\n\r\n"))
        .await
        .unwrap();
    server.fails_with("announced an address of").await;
}
