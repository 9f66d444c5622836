//! Two hosts on one machine: network namespaces that a pair of virtual interfaces joins.

use anyhow::ensure;
use tokio::process::Command;

use crate::harness::{Child, Outcome, Row};

/// Runs a case on the near host. The namespaces need no privilege, and end with their processes.
pub(super) async fn on_the_near_host(row: Row, case: &str) -> Outcome {
    let script = script("ip link add name near type veth peer name far", "near", 1);
    let launcher = ["unshare", "--map-root-user", "--net", "sh", "-ec", &script];
    Child::launch(row, case, &launcher)?.finish().await
}

/// Starts a role on the far host, from a case on the near one. The link is up once the role runs.
pub(super) fn start_far(row: Row, role: &str) -> anyhow::Result<Child> {
    let fetch = "nsenter --net --target $PPID ip link set far netns $$";
    let script = script(fetch, "far", 2);
    Child::launch(row, role, &["unshare", "--net", "sh", "-ec", &script])
}

/// From now on the far host drops all that it is sent, and says nothing.
pub(super) async fn cut_off(far: &Child) -> Outcome {
    let mut command = Command::new("nsenter");
    command.args(["--net", "--target", &far.id().to_string()]);
    command.args(["ip", "address", "flush", "dev", "far"]);
    ensure!(command.status().await?.success(), "{command:?} failed");
    Ok(())
}

/// Gets an interface, gives it an address, and runs the test's binary with libfabric confined to it.
fn script(get: &str, interface: &str, host: u8) -> String {
    let (ip, variable) = (format!("198.18.1.{host}"), Row::IP_VARIABLE);
    format!(
        r#"export PATH="$PATH:/usr/sbin:/sbin"
        {get}
        ip address add {ip}/24 dev {interface}
        ip link set {interface} up
        ip link set lo up
        # libfabric lists an interface only once its carrier is up, which takes both ends and a moment.
        [ {interface} = near ] || until ip link show far | grep -q "state UP"; do sleep 0.02; done
        for provider in TCP NET SOCKETS UDP; do export FI_${{provider}}_IFACE={interface}; done
        {variable}={ip} exec "$0""#
    )
}
