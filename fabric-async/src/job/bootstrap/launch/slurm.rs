//! Finds the address of a Slurm node, whose name need not be that of a host.

use std::process::{Command, Stdio};

use crate::{background, host_port};

/// Gives `NODE:PORT` as it is if that resolves, and else with the node's `NodeAddr`. Thousands of ranks should not ask the
/// controller without need.
pub(super) async fn resolve_node(address: String) -> String {
    let Some((node, port)) = address
        .rsplit_once(':')
        .filter(|(node, _)| !node.starts_with('-'))
    else {
        return address;
    };
    if host_port::resolve(&address).await.is_ok() {
        return address;
    }
    let mut scontrol = Command::new("scontrol");
    scontrol
        .args(["--oneliner", "show", "node", node])
        .stdin(Stdio::null());
    let output = background::unblock(move || scontrol.output()).await;
    let text = output
        .ok()
        .and_then(Result::ok)
        .map(|output| output.stdout)
        .unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let host = text
        .split_whitespace()
        .find_map(|word| word.strip_prefix("NodeAddr="));
    host.zip(port.parse::<u16>().ok())
        .map_or(address.clone(), host_port::text_of)
}
